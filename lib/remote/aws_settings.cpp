#include "remote/aws_settings.hpp"

#include <ctime>
#include <filesystem>

#include "remote/command_output.hpp"
#include "remote/url.hpp"
#include "sys/fail.hpp"
#include "sys/file.hpp"
#include "sys/json.hpp"
#include "sys/text.hpp"

namespace fst {
namespace {

using IniFile = std::map<std::string, std::map<std::string, std::string>>;

std::string one_spaced(std::string_view words) {
  std::string joined;
  for (const std::string_view word : split(trim(words), ' ')) {
    if (!word.empty()) joined.append(joined.empty() ? "" : " ").append(word);
  }
  std::erase(joined, '"');
  return joined;
}

/// A key without a value starts a group of the more indented lines below it.
IniFile read_aws_file(const char* variable, std::string_view usual_path) {
  std::string path = environment(variable).value_or(std::string(usual_path));
  if (path.starts_with("~/")) path.replace(0, 1, environment("HOME").value_or("~"));
  IniFile file;
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return file;
  const std::string text = read_text_file(path, 16 * MiB, Failure::usage);
  std::string section;
  std::string group;
  std::size_t group_indent = 0;
  for (const std::string_view raw : split(text, '\n')) {
    const std::string_view line = trim(raw);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    const std::size_t indent = raw.find_first_not_of(" \t");
    if (indent <= group_indent || line.starts_with('[')) group.clear();
    if (line.starts_with('[')) {
      file[section = one_spaced(line.substr(1, line.find(']') - 1))];
    } else if (const std::size_t equals = line.find_first_of("=:"); equals != std::string_view::npos) {
      const std::string key = lower(trim(line.substr(0, equals)));
      const std::string_view value = trim(line.substr(equals + 1));
      if (!value.empty()) {
        file[section][group + key] = value;
      } else if (group.empty()) {
        group = key + '.';
        group_indent = indent;
      }
    }
  }
  return file;
}

std::optional<std::string> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    std::string value(trim(environment(name).value_or("")));
    if (!value.empty()) return value;
  }
  return std::nullopt;
}

/// Of ISO 8601, as in 2030-01-31T12:00:00.5+01:00.
std::optional<std::chrono::system_clock::time_point> parse_expiry(const std::string& text) {
  std::tm time{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (rest == nullptr) return std::nullopt;
  while (*rest == '.' || (*rest >= '0' && *rest <= '9')) ++rest;
  std::tm zone{};
  const long offset = strptime(rest, "%z", &zone) != nullptr ? zone.tm_gmtoff : 0;
  return std::chrono::system_clock::from_time_t(timegm(&time) - offset);
}

/// Neither the command nor its output is ever shown, since both may hold secrets.
AwsCredentials credentials_of_process(const std::string& command, const std::string& origin) {
  const std::optional<std::string> output = output_of_command(command);
  if (!output) fail(Failure::unavailable, "{} failed. Run it by hand to see why, or log in again.", origin);
  Json reply;
  try {
    reply = parse_json(*output, "", Failure::unavailable);
  } catch (const Error&) {
    reply = {};
  }
  const auto member = [&](std::string_view name) {
    return reply.find(name) != nullptr ? reply.find(name)->text : "";
  };
  if (member("AccessKeyId").empty() || member("SecretAccessKey").empty())
    fail(Failure::unavailable, "{} printed no JSON with AccessKeyId and SecretAccessKey. Mend it.", origin);
  return {member("AccessKeyId"), member("SecretAccessKey"), member("SessionToken"),
          parse_expiry(member("Expiration")), origin};
}

}  // namespace

AwsSettings::AwsSettings()
    : profile_name_(first_variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}).value_or("default")) {
  IniFile config = read_aws_file("AWS_CONFIG_FILE", "~/.aws/config");
  IniFile secrets = read_aws_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
  const std::string section = "profile " + profile_name_;
  if (profile_name_ != "default" && !config.contains(section) && !secrets.contains(profile_name_)) {
    fail(Failure::usage,
         "AWS_PROFILE names {}, which neither ~/.aws/config nor ~/.aws/credentials has. Add it.",
         quote(profile_name_));
  }
  // What is merged first counts.
  profile_.merge(secrets[profile_name_]);
  profile_.merge(config[section]);
  if (profile_name_ == "default") profile_.merge(config["default"]);
  if (const auto name = setting("services")) services_ = config["services " + *name];
}

std::optional<std::string> AwsSettings::setting(const std::string& name) const {
  const auto found = profile_.find(name);
  return found == profile_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<AwsCredentials> AwsSettings::credentials() const {
  const auto from = [](const auto& key_id, const auto& secret, const auto& token, const std::string& origin) {
    if (!secret) fail(Failure::usage, "{} has an AWS access key, but no secret key. Add that.", origin);
    return AwsCredentials{*key_id, *secret, token.value_or(""), std::nullopt, origin};
  };
  if (const auto key_id = first_variable({"AWS_ACCESS_KEY_ID"})) {
    return from(key_id, first_variable({"AWS_SECRET_ACCESS_KEY"}),
                first_variable({"AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"}), "the environment");
  }
  const std::string profile = "the profile " + quote(profile_name_);
  if (setting("role_arn") || setting("sso_session") || setting("sso_start_url")) {
    if (!setting("credential_process")) {
      fail(Failure::unavailable,
           "{} uses a role or single sign-on, which fst leaves to the AWS tools. Run `eval \"$(aws configure "
           "export-credentials --format env)\"` first, or use a profile whose credential_process is `aws "
           "configure export-credentials --profile {}`.",
           profile, printable(profile_name_));
    }
  } else if (const auto key_id = setting("aws_access_key_id")) {
    return from(key_id, setting("aws_secret_access_key"), setting("aws_session_token"), profile);
  }
  if (const auto command = setting("credential_process"))
    return credentials_of_process(*command, "the credential_process of " + profile);
  return std::nullopt;
}

std::string AwsSettings::region() const {
  return first_variable({"AWS_REGION", "AWS_DEFAULT_REGION"})
      .value_or(setting("region").value_or("us-east-1"));
}

std::optional<std::string> AwsSettings::endpoint() const {
  const std::string ignores = first_variable({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"})
                                  .value_or(setting("ignore_configured_endpoint_urls").value_or(""));
  if (lower(ignores) == "true") return std::nullopt;
  auto endpoint = first_variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"});
  if (!endpoint && services_.contains("s3.endpoint_url")) endpoint = services_.at("s3.endpoint_url");
  if (!endpoint) endpoint = setting("endpoint_url");
  // The form of awscli-plugin-endpoint, which several providers still tell their users to write.
  if (!endpoint) endpoint = setting("s3.endpoint_url");
  if (!endpoint) return std::nullopt;
  if (!Url::parse(*endpoint).is_web()) {
    fail(
        Failure::usage,
        "the S3 endpoint is no URL. Let AWS_ENDPOINT_URL, or the profile's endpoint_url, start with https:// "
        "or http://.");
  }
  return without_trailing_slashes(*endpoint);
}

std::string AwsSettings::addressing_style() const {
  return lower(setting("s3.addressing_style").value_or("auto"));
}

std::string AwsSettings::ca_bundle() const {
  return first_variable({"AWS_CA_BUNDLE"}).value_or(setting("ca_bundle").value_or(""));
}

}  // namespace fst
