#pragma once

#include <functional>
#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/state.hpp>
#include <stint/device/cpu.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/store/store.hpp>

// Initialises a state from tensors that another run or another program wrote. A `key` names a
// checkpoint's folder, a safetensors file, an index, or a folder with one such file or index or
// with PyTorch's sharded safetensors.
namespace stint {

struct load_options {
  /// What a tensor of the state is called in the files, or "" to leave it alone. Several may have
  /// one source, as tied weights do. Without it, all are loaded under their own names.
  std::function<std::string(const std::string& name)> stored_name{};
  /// Leave alone, rather than refuse, the tensors that the files lack.
  bool allow_missing = false;
  /// Let the files have tensors that are not asked for.
  bool allow_extra = false;
  /// Leave alone those that are stored with another shape or dtype.
  bool allow_misshapen = false;
  /// Convert among F32, F16 and BF16, rounding to nearest even.
  bool convert_floats = false;
};

/// What was not loaded, in name order.
struct load_report {
  std::vector<std::string> missing{};    ///< By their names in the state.
  std::vector<std::string> extra{};      ///< By their names in the files.
  std::vector<std::string> misshapen{};  ///< By their names in the state.
};

struct tensor_info {
  std::string name;
  std::string type;  ///< As safetensors spells it.
  dims shape;
};

/// Lists the stored tensors in name order. It reads only headers.
STINT_INLINE std::vector<tensor_info> list_tensors(const any_store& from, const std::string& key);

namespace detail {
STINT_INLINE load_report load_pretrained(const state_contents& whole, const any_store& from,
                                         const std::string& key, const load_options& options,
                                         copier& device);
}

/// Fills this rank's part of the tensors, whatever its layout, without talking to other ranks. The
/// device must have finished with them. What `options` does not allow throws `config_error` before
/// any memory changes. In a job, call it from the `initialise` that is passed to `restore`.
template <device Device = cpu>
load_report load_pretrained(state& whole, const any_store& from, const std::string& key,
                            const load_options& options = {}, const Device& where = Device{}) {
  detail::device_copier<Device> copier{where};
  return detail::load_pretrained(detail::state_access::of(whole), from, key, options, copier);
}

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/checkpoint/pretrained.ipp>
#endif
