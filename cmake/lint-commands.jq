# Turns the build's compile commands into those for clang-tidy.

# It cannot read CUDA 13's headers in a .cu file. It sees the kernels where they are compiled as
# C++, for the doubles.
def is_readable: .file | test("cmake_pch|\\.cu$") | not;

# The library's sources and one example read the headers as text, for the checks of the preprocessor.
# A precompiled header serves only the code generation flags that it was made with.
def takes_header:
  (.file | ltrimstr($root) | test("^/(src/|examples/minimal/minimal.cpp)|/stint_compiled.dir/") | not)
  and (.command | contains(" -DSTINT_SEPARATE_COMPILATION") and (test(" -[fm]") | not));

map(select(is_readable)
    | .command |= gsub(" -Winvalid-pch -include [^ ]+| -O[0-3]| --param=[^ ]+"; "")
    | if takes_header then .command += " -include-pch " + $header else . end)
# A file that is built for both backends is read once.
| group_by(.file) | map(max_by(.command | contains("-DON_NCCL")))
