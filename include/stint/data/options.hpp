#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include <stint/core/time.hpp>

namespace stint {

// NOLINTNEXTLINE(readability-enum-initial-value): only the second name of a format has a value.
enum class token_format : std::uint8_t {
  /// By the header of llm.c or NumPy, or by Megatron's index. A file that has none of them is
  /// nanoGPT's if its name ends in .bin, is refused if it ends in .npy, and is otherwise text.
  automatic,
  llmc,     ///< A header, then 16-bit (GPT-2) or 32-bit (Llama 3) tokens.
  nanogpt,  ///< 16-bit tokens and nothing else.
  text,     ///< Each byte is a token.
  uint32,   ///< 32-bit tokens and nothing else. It is never guessed.
  uint16 = nanogpt,
};

/// How to tell where the documents in a sample begin.
enum class document_marks : std::uint8_t {
  none,
  end_token,    ///< After each `document_token`, as in Megatron's and OLMo's data.
  start_token,  ///< At each `document_token`, as in llm.c's.
  index,        ///< Where Megatron's `.idx` says. That takes further reads.
};

struct dataset_options {
  /// The tokens that the model sees of each sample.
  std::int64_t context = 0;
  /// The tokens from one sample's start to the next. 0 means `context`.
  std::int64_t stride = 0;
  token_format format = token_format::automatic;
  /// Reading a token that is not below this is an error.
  std::int32_t vocabulary = std::numeric_limits<std::int32_t>::max();
  /// How many reads are under way at once.
  int threads = 8;
  /// How long to wait for a store that has stopped answering.
  seconds timeout{60};
  /// With any but `none`, a batch has its `document_starts`.
  document_marks documents = document_marks::none;
  std::int32_t document_token = -1;
};

/// How often a `data_loader` draws from each of a data set's keys, from some point on.
struct mixture_phase {
  /// A value of the cursor. With a constant batch, that is the steps before times the batch.
  std::int64_t from_sample = 0;
  /// One for each key. Only their ratios count.
  std::vector<double> weights{};
};

using mixture = std::vector<mixture_phase>;

}  // namespace stint
