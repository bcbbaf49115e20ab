option(STINT_UNITY "Compile the larger targets as one unit each: quicker from cold, slower to edit" ON)

# For a target whose files spend their time instantiating the same templates.
function(stint_compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${STINT_UNITY} UNITY_BUILD_BATCH_SIZE 0
                        UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
endfunction()
