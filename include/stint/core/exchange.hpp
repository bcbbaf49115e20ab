#pragma once

#include <functional>
#include <string>
#include <vector>

namespace stint {

/// A blocking all-gather of short texts, outside any communicator: every rank passes its own and
/// gets everybody's, in rank order.
using text_exchange = std::function<std::vector<std::string>(const std::string&)>;

}  // namespace stint
