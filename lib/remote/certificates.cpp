#include "remote/certificates.hpp"

#include <filesystem>
#include <optional>

#include "fst/error.hpp"
#include "sys/shared_library.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

constexpr int set_verify_store = 106;             // SSL_CTRL_SET_VERIFY_CERT_STORE
constexpr unsigned long partial_chain = 0x80000;  // X509_V_FLAG_PARTIAL_CHAIN, which libcurl sets too

/// That of libcurl, which need not be the one that fst was linked to.
struct OpenSsl {
  explicit OpenSsl(const SharedLibrary& library) {
    const auto bind = [&]<class Function>(Function*& function, const char* name) {
      function = library.function<Function>(name);
    };
    bind(version, "OpenSSL_version");
    bind(new_store, "X509_STORE_new");
    bind(free_store, "X509_STORE_free");
    bind(load_locations, "X509_STORE_load_locations");
    bind(set_flags, "X509_STORE_set_flags");
    bind(control, "SSL_CTX_ctrl");
    bind(clear_errors, "ERR_clear_error");
  }

  const char* (*version)(int) = nullptr;
  void* (*new_store)() = nullptr;
  void (*free_store)(void*) = nullptr;
  int (*load_locations)(void*, const char*, const char*) = nullptr;
  int (*set_flags)(void*, unsigned long) = nullptr;
  long (*control)(void*, int, long, void*) = nullptr;
  void (*clear_errors)() = nullptr;
};

std::optional<OpenSsl> find_openssl_of_curl() {
  try {
    const OpenSsl found{SharedLibrary(curl_library)};
    // libcurl may have another TLS library, or be bound to a program's own copy of this one.
    const std::vector<std::string_view> words = split(found.version(0), ' ');
    const char* in_use = curl().version->ssl_version;
    if (in_use != nullptr && words.size() > 1 && in_use == "OpenSSL/" + std::string(words[1])) return found;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

const std::optional<OpenSsl>& openssl_of_curl() {
  static const std::optional<OpenSsl> found = find_openssl_of_curl();
  return found;
}

std::shared_ptr<void> parse_bundle(const char* path) {
  const std::optional<OpenSsl>& openssl = openssl_of_curl();
  if (!openssl || path == nullptr) return nullptr;
  std::shared_ptr<void> store(openssl->new_store(), openssl->free_store);
  if (store && openssl->load_locations(store.get(), path, nullptr) == 1 &&
      openssl->set_flags(store.get(), partial_chain) == 1)
    return store;
  openssl->clear_errors();
  return nullptr;
}

const char* bundle_of_curl() {
  return curl().version->age >= CURLVERSION_SEVENTH ? curl().version->cainfo : nullptr;
}

}  // namespace

Certificates Certificates::of_environment() {
  Certificates certificates{.folder = environment("SSL_CERT_DIR").value_or("")};
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    const std::optional<std::string> path = environment(name);
    if (!path) continue;
    std::error_code ignored;
    (std::filesystem::is_directory(*path, ignored) ? certificates.folder : certificates.bundle) = *path;
    certificates.variable = name;
    break;
  }
  return certificates;
}

void* ParsedBundles::find(const std::string& bundle) {
  const std::lock_guard lock(mutex_);
  if (has_given_up_) return nullptr;
  const auto [store, is_new] = stores_.try_emplace(bundle);
  if (is_new) store->second = parse_bundle(bundle.empty() ? bundle_of_curl() : bundle.c_str());
  return store->second.get();
}

void ParsedBundles::give_up() {
  const std::lock_guard lock(mutex_);
  has_given_up_ = true;
}

CURLcode ParsedBundles::use_in(CURL* /*easy*/, void* context, void* parsed) {
  constexpr long shared = 1;
  return openssl_of_curl()->control(context, set_verify_store, shared, parsed) == 1 ? CURLE_OK
                                                                                    : CURLE_OUT_OF_MEMORY;
}

}  // namespace fst
