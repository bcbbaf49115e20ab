// A profiler that logs NVTX ranges. NVTX loads it, as it does Nsight, from NVTX_INJECTION64_PATH.
#include <nvtx3/nvToolsExt.h>

#include "script.hpp"

namespace {

thread_local int depth = 0;

int push(const char* name) {
  doubles::note(std::string{"range "} + name);
  return depth++;
}

int pop() {
  doubles::require(depth > 0, "nvtxRangePop", "this thread has no open range");
  return --depth;
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_for) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(table_for(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
