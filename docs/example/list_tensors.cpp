// Loads a checkpoint as BF16, and prints each tensor's name, type and checksum.
#include <cstdio>
#include <fst/fst.hpp>
#include <string>

int main(int argc, char** argv) try {
  fst::Options options;  // the first GPU, or else the CPU
  options.dtype = fst::DType::bf16;

  const fst::Checkpoint checkpoint({argv + 1, argv + argc}, options);
  const fst::Model model = fst::Plan(checkpoint, options).load();

  for (const fst::Tensor& tensor : model.tensors()) {
    // tensor.data.get() is its address on tensor.device, for as long as a copy of tensor.data lives.
    std::printf("%s %s %08x\n", std::string(tensor.name).c_str(),
                std::string(fst::name_of(tensor.dtype)).c_str(), tensor.crc32.value());
  }
} catch (const fst::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return error.exit_code();
}
