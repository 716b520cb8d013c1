#include "save/saved_index.hpp"

#include "sys/json_writer.hpp"

namespace fst {

std::string saved_index(const Layout& layout, const SavedSet& set) {
  std::uint64_t total_size = 0;
  for (const SavedFile& file : set.saved_files()) total_size += file.data_bytes;
  JsonWriter json(2);
  json.begin_object().key("metadata").begin_object().field("total_size", total_size).end();
  json.key("weight_map").begin_object();
  for (const SavedFile& file : set.saved_files()) {
    const std::string file_name = file.file_name();
    for (const std::uint32_t output : file.outputs) json.field(layout.outputs[output].name, file_name);
  }
  return json.finish();
}

}  // namespace fst
