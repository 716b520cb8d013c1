#include "remote/curl.hpp"

#include "sys/fail.hpp"
#include "sys/shared_library.hpp"

namespace fst {
namespace {

Curl bind_curl(const SharedLibrary& library) {
#define FST_CURL(name) library.function<decltype(curl_##name)>("curl_" #name)
  if (FST_CURL(global_init)(CURL_GLOBAL_DEFAULT) != CURLE_OK) fail(Failure::unavailable, "it does not start");
  return {.easy_init = FST_CURL(easy_init),
          .easy_cleanup = FST_CURL(easy_cleanup),
          .easy_reset = FST_CURL(easy_reset),
          .easy_setopt = FST_CURL(easy_setopt),
          .easy_getinfo = FST_CURL(easy_getinfo),
          .easy_strerror = FST_CURL(easy_strerror),
          .multi_init = FST_CURL(multi_init),
          .multi_cleanup = FST_CURL(multi_cleanup),
          .multi_add_handle = FST_CURL(multi_add_handle),
          .multi_remove_handle = FST_CURL(multi_remove_handle),
          .multi_perform = FST_CURL(multi_perform),
          .multi_poll = FST_CURL(multi_poll),
          .multi_info_read = FST_CURL(multi_info_read),
          .slist_append = FST_CURL(slist_append),
          .slist_free_all = FST_CURL(slist_free_all),
          .version = FST_CURL(version_info)(CURLVERSION_NOW)};
#undef FST_CURL
}

Curl load_curl() {
  try {
    return bind_curl(SharedLibrary("libcurl.so.4"));
  } catch (const Error& error) {
    fail(Failure::unavailable,
         "a URL needs libcurl, which can't be loaded: {}. Install it (on Debian and Ubuntu, `apt install "
         "curl`), or download the model and give its folder.",
         error.what());
  }
}

}  // namespace

const Curl& curl() {
  static const Curl loaded = load_curl();
  return loaded;
}

}  // namespace fst
