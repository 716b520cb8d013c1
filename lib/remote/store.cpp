#include "remote/store.hpp"

#include "sys/fail.hpp"
#include "sys/text.hpp"

namespace fst {

void limit_listing(std::size_t names, const std::string& folder) {
  if (names <= most_names_in_listing) return;
  fail(Failure::usage, "{} has more than {}. Give the model's own folder, or its index.", printable(folder),
       format_count(most_names_in_listing, "name"));
}

std::string bare_etag(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  if (etag.size() >= 2 && etag.starts_with('"') && etag.ends_with('"'))
    etag = etag.substr(1, etag.size() - 2);
  return std::string(etag);
}

}  // namespace fst
