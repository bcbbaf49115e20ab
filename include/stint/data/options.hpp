#pragma once

#include <cstdint>
#include <limits>

#include <stint/core/time.hpp>

namespace stint {

enum class token_format : std::uint8_t {
  automatic,  ///< llm.c by its magic number, else nanoGPT if the name ends in .bin, else text.
  llmc,       ///< A header, then 16-bit (GPT-2) or 32-bit (Llama 3) tokens.
  nanogpt,    ///< 16-bit tokens and nothing else.
  text,       ///< Each byte is a token.
  uint32,     ///< 32-bit tokens and nothing else. It is never guessed.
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
};

}  // namespace stint
