#pragma once

#include <bigtorch/error.h>
#include <bigtorch/util/text_file.h>

#include <cmath>
#include <filesystem>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/strict.h"

namespace generate {

/// An object in one of a model's JSON files. Errors name the file and the key; null means absent.
///
/// It remembers which keys were asked for, so that a setting which no code has looked at can be
/// reported afterwards. Copies share the JSON and that record.
class Config {
 public:
  Config(nlohmann::json json, std::string origin)
      : Config(std::make_shared<const nlohmann::json>(std::move(json)), std::move(origin)) {}

  static Config parse(const std::string& text, const std::string& origin) {
    try {
      auto json = nlohmann::json::parse(bigtorch::detail::to_strict_json(text));
      if (!json.is_object()) throw std::runtime_error(origin + " is not a JSON object");
      // Copying and printing JSON recurse.
      if (!is_shallow(json, 32))
        throw std::runtime_error(origin + " nests more than 32 levels deep");
      return {std::move(json), origin};
    } catch (const nlohmann::json::exception& error) {
      throw std::runtime_error(origin + " is not valid JSON: " + error.what());
    }
  }

  static Config read(const std::filesystem::path& path) {
    return parse(bigtorch::read_text_file(path), path);
  }

  /// Nothing if the folder has no such file. A dangling link is an error.
  static std::optional<Config> read_if_there(const std::filesystem::path& path) {
    if (!std::filesystem::exists(std::filesystem::symlink_status(path))) return std::nullopt;
    return read(path);
  }

  [[nodiscard]] const nlohmann::json& json() const { return *json_; }

  /// Whether the key is there, even as null.
  [[nodiscard]] bool mentions(std::string_view key) const {
    asked_->emplace(key);
    return json_->contains(key);
  }

  [[nodiscard]] bool has(std::string_view key) const {
    return mentions(key) && !json_->at(key).is_null();
  }

  [[nodiscard]] const nlohmann::json& raw(std::string_view key) const {
    if (!has(key)) refuse("it lacks " + quote(key));
    return json_->at(key);
  }

  template <class T>
  [[nodiscard]] T get(std::string_view key) const {
    try {
      return raw(key).get<T>();
    } catch (const nlohmann::json::exception&) {
      refuse(quote(key) + " has the wrong type");
    }
  }

  template <class T>
  [[nodiscard]] T get(std::string_view key, T fallback) const {
    return has(key) ? get<T>(key) : fallback;
  }

  /// A count or a dimension.
  [[nodiscard]] std::int64_t size(std::string_view key, std::int64_t most = 1 << 24) const {
    const auto value = get<double>(key);
    if (value < 1 || value > static_cast<double>(most) || value != std::floor(value))
      refuse(quote(key) + " must be a whole number from 1 to " + std::to_string(most));
    return static_cast<std::int64_t>(value);
  }

  [[nodiscard]] std::int64_t size_or(std::string_view key, std::int64_t fallback) const {
    return has(key) ? size(key) : fallback;
  }

  /// The value of `key`, or an empty object.
  [[nodiscard]] Config child(std::string_view key) const {
    return has(key) ? part(raw(key)) : Config(nlohmann::json::object(), origin_);
  }

  /// The items of the array, or the values of the object, that `key` holds.
  [[nodiscard]] std::vector<Config> children(std::string_view key) const {
    std::vector<Config> items;
    if (has(key))
      for (const auto& item : raw(key)) items.push_back(part(item));
    return items;
  }

  /// Other JSON, whose errors name the same file.
  [[nodiscard]] Config within(nlohmann::json other) const { return {std::move(other), origin_}; }

  /// Refuses any value but the one that is implemented. Null refuses every value.
  void require(std::string_view key, const nlohmann::json& implemented) const {
    if (has(key) && raw(key) != implemented) {
      const auto text = raw(key).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
      refuse(quote(key) + ": " + text.substr(0, 200) + " is not implemented");
    }
  }

  /// Declares that these keys, given with spaces between them, cannot change the tokens.
  void ignore(const std::string& keys) const {
    std::istringstream words(keys);
    for (std::string key; words >> key;) asked_->insert(key);
  }

  /// The keys that have a value and that nothing has asked for or ignored.
  [[nodiscard]] std::vector<std::string> unread() const {
    std::vector<std::string> keys;
    for (const auto& item : json_->items())
      if (!item.value().is_null() && !asked_->contains(item.key())) keys.push_back(item.key());
    return keys;
  }

  void refuse_unread() const {
    for (const std::string& key : unread()) require(key, nullptr);
  }

  /// Tells the user of a setting that has no effect here, just as it has none in transformers.
  void note_ignored(std::string_view key) const {
    std::cerr << bigtorch::printable("note: " + origin_ + ": " + quote(key) + " is not used")
              << '\n';
  }

  void note_unread() const {
    for (const std::string& key : unread()) note_ignored(key);
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw std::runtime_error(origin_ + ": " + cause);
  }

  static std::string quote(std::string_view text) {
    return "'" + std::string(text.substr(0, 200)) + "'";
  }

 private:
  Config(std::shared_ptr<const nlohmann::json> json, std::string origin)
      : json_(std::move(json)), origin_(std::move(origin)) {}

  /// A value inside this JSON, without a copy.
  [[nodiscard]] Config part(const nlohmann::json& value) const {
    return {std::shared_ptr<const nlohmann::json>(json_, &value), origin_};
  }

  static bool is_shallow(const nlohmann::json& json, int levels) {
    if (!json.is_structured()) return true;
    return levels > 0 && std::all_of(json.begin(), json.end(), [&](const auto& item) {
             return is_shallow(item, levels - 1);
           });
  }

  std::shared_ptr<const nlohmann::json> json_;
  std::string origin_;
  std::shared_ptr<std::set<std::string>> asked_ = std::make_shared<std::set<std::string>>();
};

}  // namespace generate
