#pragma once

#include <bigtorch/detail/io/file.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace generate {

/// An object in one of a model's JSON files. Errors name the file and the key; null means absent.
class Config {
 public:
  Config(nlohmann::json json, std::string origin)
      : json_(std::move(json)), origin_(std::move(origin)) {}

  static Config read(const std::filesystem::path& path) {
    try {
      auto json = nlohmann::json::parse(bigtorch::read_text_file(path));
      // Copying and printing JSON recurse.
      if (!is_shallow(json, 32))
        throw std::runtime_error(path.string() + " nests more than 32 levels deep");
      return {std::move(json), path};
    } catch (const nlohmann::json::exception& error) {
      throw std::runtime_error(path.string() + " is not valid JSON: " + error.what());
    }
  }

  [[nodiscard]] bool has(const std::string& key) const {
    return json_.contains(key) && !json_[key].is_null();
  }

  [[nodiscard]] const nlohmann::json& raw(const std::string& key) const {
    if (!has(key)) refuse("it lacks '" + key + "'");
    return json_[key];
  }

  template <class T>
  [[nodiscard]] T get(const std::string& key) const {
    try {
      return raw(key).get<T>();
    } catch (const nlohmann::json::exception&) {
      refuse("'" + key + "' has the wrong type");
    }
  }

  template <class T>
  [[nodiscard]] T get(const std::string& key, T fallback) const {
    return has(key) ? get<T>(key) : fallback;
  }

  /// A count or a dimension.
  [[nodiscard]] std::int64_t size(const std::string& key, std::int64_t most = 1 << 24) const {
    const auto value = get<double>(key);
    if (value < 1 || value > static_cast<double>(most) || value != std::floor(value)) {
      refuse("'" + key + "' must be a whole number from 1 to " + std::to_string(most));
    }
    return static_cast<std::int64_t>(value);
  }

  [[nodiscard]] Config child(const std::string& key) const {
    return within(has(key) ? json_[key] : nlohmann::json::object());
  }
  [[nodiscard]] Config within(nlohmann::json part) const { return {std::move(part), origin_}; }

  /// Refuses any value but the one that is implemented.
  void require(const std::string& key, const nlohmann::json& implemented) const {
    if (has(key) && json_[key] != implemented)
      refuse("'" + key + "': " + json_[key].dump().substr(0, 200) + " is not implemented");
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw std::runtime_error(origin_ + ": " + cause);
  }

 private:
  static bool is_shallow(const nlohmann::json& json, int levels) {
    if (!json.is_structured()) return true;
    return levels > 0 && std::all_of(json.begin(), json.end(), [&](const auto& item) {
             return is_shallow(item, levels - 1);
           });
  }

  nlohmann::json json_;
  std::string origin_;
};

}  // namespace generate
