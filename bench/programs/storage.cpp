// Times one rank's durable save or restore through `checkpointer`, or bare AES-GCM decryption.
//   storage_bench save|restore DIR MIB [KEY_FILE]        storage_bench decrypt MIB
// It prints one JSON line. `extra_mib` is the peak memory beyond the state and its snapshot.
#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include <stint/stint.hpp>
#include <stint/store/detail/encryption/envelope.hpp>
#include <stint/store/encrypted.hpp>

namespace {

constexpr std::size_t mib = std::size_t{1} << 20U;
constexpr std::size_t tensor_bytes = 64 * mib;

using stint::detail::time_taken;

void report(stint::seconds taken, std::size_t expected_mib) {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  fmt::print("{{\"seconds\": {}, \"extra_mib\": {}}}\n", taken.count(),
             static_cast<double>(usage.ru_maxrss) / 1024 - static_cast<double>(expected_mib));
}

/// One chunk again and again, so that nothing but the cipher is timed.
void decrypt(std::size_t size_mib) {
  using namespace stint::detail;
  const std::array<std::byte, nonce_bytes> nonce{};
  byte_string plain(cipher_chunk);
  byte_string sealed(cipher_chunk + tag_bytes);
  gcm cipher{secret{}};
  cipher.seal(nonce, plain, sealed);
  const auto taken = time_taken([&] {
    for (std::size_t done = 0; done < size_mib * mib; done += cipher_chunk) {
      if (!cipher.open(nonce, sealed, plain)) throw stint::error{"decryption failed"};
    }
  });
  report(taken, 0);
}

class model {
 public:
  explicit model(std::size_t size_mib) : values_{stint::cpu{}, size_mib * mib / 8} {
    std::ranges::fill(values_, 0);
    for (std::size_t at = 0; at < values_.size(); at += tensor_bytes / 8) {
      const auto count = std::min(tensor_bytes / 8, values_.size() - at);
      const std::span tensor{values_.data() + at, count};
      state_.add(fmt::format("tensor{:012}", at), tensor);
    }
  }

  stint::seconds save(const stint::any_store& run) {
    for (std::int64_t at = 0; auto& value : values_) value = value_at(at++);
    const stint::mesh alone{0, 1};
    stint::cpu::stream stream;
    stint::checkpointer<stint::cpu> checkpoints{run};
    checkpoints.reserve(state_, alone);
    return time_taken([&] {
      const auto copy = checkpoints.save(state_, alone, {1, 1}, stream);
      checkpoints.flush();
    });
  }

  stint::seconds restore(const stint::any_store& run) {
    stint::checkpointer<stint::cpu> checkpoints{run};
    const auto taken = time_taken([&] { checkpoints.restore(state_); });
    for (std::int64_t at = 0; const auto value : values_) {
      if (value != value_at(at++)) throw stint::error{"the restored state is wrong"};
    }
    return taken;
  }

 private:
  /// Nothing that a disk could compress.
  static std::int64_t value_at(std::int64_t at) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(at + 1) * 0x9E3779B97F4A7C15U);
  }

  stint::buffer<std::int64_t> values_;
  stint::state state_;
};

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.size() == 2 && words[0] == "decrypt") return decrypt(std::stoul(words[1]));
    if (words.size() < 3 || (words[0] != "save" && words[0] != "restore")) {
      throw stint::config_error{"usage: storage_bench save|restore DIR MIB [KEY_FILE]"};
    }
    stint::any_store run = stint::directory_store{words[1]};
    if (words.size() > 3)
      run = stint::encrypted_store{run, stint::wrapping_key::from_file(words[3])};
    const auto size_mib = std::stoul(words[2]);
    model trained{size_mib};
    if (words[0] == "save") return report(trained.save(run), 2 * size_mib);
    report(trained.restore(run), size_mib);
  });
}
