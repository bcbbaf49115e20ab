#include "gpt/main.hpp"

int main(int argc, char** argv) { return gpt::run_program(gpt::program::train_moe, argc, argv); }
