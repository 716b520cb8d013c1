// The AWS tools' variables and files.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

namespace fst {

struct AwsCredentials {
  std::string key_id;
  std::string secret;
  std::string session_token;
  std::optional<std::chrono::system_clock::time_point> expiry;
  std::string origin;  ///< for messages: "the profile 'work'"

  bool operator==(const AwsCredentials&) const = default;
};

class AwsSettings {
 public:
  /// Reads the files. Throws Error (usage) if AWS_PROFILE names a profile that they lack.
  AwsSettings();

  /// Nothing for anonymous access. It may run a credential_process. Throws Error (usage) or (unavailable).
  [[nodiscard]] std::optional<AwsCredentials> credentials() const;

  [[nodiscard]] std::string region() const;

  /// Nothing for AWS itself.
  [[nodiscard]] std::optional<std::string> endpoint() const;

  /// "path", "virtual" or "auto".
  [[nodiscard]] std::string addressing_style() const;

  [[nodiscard]] std::string ca_bundle() const;

 private:
  using Section = std::map<std::string, std::string>;

  [[nodiscard]] std::optional<std::string> setting(const std::string& name) const;

  std::string profile_name_;
  Section profile_;  ///< a nested setting is named as in "s3.addressing_style"
  Section services_;
};

}  // namespace fst
