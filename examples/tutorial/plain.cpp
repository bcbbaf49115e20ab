#include "model.hpp"

int main() {
  tensor weights(parameters);
  tensor momentum(parameters);
  tensor gradient(parameters);

  for (int step = 0; step < steps; ++step) {
    forward_backward(weights, batch_of(step), gradient);
    update(weights, momentum, gradient);
  }
  print_result(weights);
}
