// The input is a whole file or, so that edits needn't keep its length right, a header's JSON alone.
#include "checkpoint/header.hpp"

#include <set>

#include "checkpoint/saved_ranks.hpp"
#include "sys/numbers.hpp"
#include "target.hpp"

void fst::test::fuzz(const std::string& input) {
  std::string start;
  std::uint64_t file_bytes = input.size();
  if (input.starts_with("{\"")) {
    for (unsigned shift = 0; shift < 64; shift += 8) start += static_cast<char>(input.size() >> shift);
    file_bytes += GiB;
  }
  Header header = parse_header(start + input, file_bytes, "fuzz", true);
  parse_save_metadata(header);

  std::set<std::string> names;
  std::uint64_t end = header.file.data_offset;
  for (const SourceTensor& tensor : header.tensors) {
    expect(names.insert(tensor.name).second, "names are unique");
    expect(tensor.offset == end && tensor.bytes <= file_bytes - end, "tensors tile the file's data");
    expect(tensor.bytes == bytes_of(tensor.dtype, element_count(tensor.shape)),
           "a size follows from its shape");
    end += tensor.bytes;
  }
}
