// LibTorch's tensors in a state, without a replica.
#include <stint/checkpoint/pretrained.hpp>

#include "loop.hpp"

namespace test::libtorch {

TEST_CASE("tensors keep their shapes and dtypes in a checkpoint") {
  const test::scratch_dir dir;
  const auto source = torch::arange(6).view({2, 3});
  const std::map<std::string, torch::Tensor> tensors{{"BF16", source.to(torch::kBFloat16)},
                                                     {"BOOL", source.to(torch::kBool)},
                                                     {"F16", source.to(torch::kHalf)},
                                                     {"F8_E4M3", source.to(torch::kFloat8_e4m3fn)},
                                                     {"I64", source},
                                                     {"I8", source.to(torch::kChar)}};
  stint::state state;
  for (const auto& [name, tensor] : tensors) stint::libtorch::add(state, name, tensor);
  stint::checkpointer<stint::cpu> checkpoints{dir.store()};
  stint::cpu::stream stream;
  checkpoints.save(state, {}, {1, 1}, stream);
  checkpoints.flush();
  const auto stored = stint::list_tensors(dir.store(), stint::list_checkpoints(dir.store())[0].key);
  CHECK(stored.size() == tensors.size());
  for (const auto& each : stored) {
    CHECK((each.type == each.name && each.shape == stint::dims{2, 3}));
  }
}

TEST_CASE("a packed FP4 tensor is stored with its values' shape, beside its scales") {
  const test::scratch_dir dir;
  const auto bytes = torch::arange(6, torch::kByte).view({2, 3});
  stint::state state;
  stint::libtorch::add(state, "F4", bytes.view(torch::kFloat4_e2m1fn_x2));
  stint::libtorch::add(state, "F8_E8M0", bytes.clone().view(torch::kFloat8_e8m0fnu));
  stint::checkpointer<stint::cpu> checkpoints{dir.store()};
  stint::cpu::stream stream;
  checkpoints.save(state, {}, {1, 1}, stream);
  checkpoints.flush();
  const auto stored = stint::list_tensors(dir.store(), stint::list_checkpoints(dir.store())[0].key);
  CHECK((stored.at(0).type == "F4" && stored.at(0).shape == stint::dims{2, 6}));
  CHECK((stored.at(1).type == "F8_E8M0" && stored.at(1).shape == stint::dims{2, 3}));
}

TEST_CASE("a tensor that is assigned another in the update is refused by name") {
  const test::scratch_dir dir;
  auto average = torch::zeros({1000});
  stint::state state;
  stint::libtorch::add(state, "average", average);
  stint::cpu::stream stream;
  stint::job<stint::host> job{options_for(dir)};
  CHECK_FAILS(stint::config_error, "no longer uses the memory of 'average'",
              job.run([&](auto& gen) {
                gen.restore(state);
                while (gen.steps_remain(5))
                  gen.commit(stream, [&] { average = 0.9 * average + 0.1; });
              }));
}

}  // namespace test::libtorch
