#pragma once

#include <algorithm>
#include <initializer_list>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bigtorch/error.h"

namespace bigtorch {

/// A map like Python's dict: it iterates in insertion order and compares without it.
template <class Key, class Value>
class OrderedMap {
 public:
  /// The type of the keys.
  using key_type = Key;
  /// The type of the values.
  using mapped_type = Value;
  /// One entry: a key and its value.
  using value_type = std::pair<Key, Value>;
  /// Iterates over the entries, which only set() can change.
  using const_iterator = typename std::vector<value_type>::const_iterator;

  OrderedMap() = default;
  /// Of two entries with one key, the later value wins.
  OrderedMap(std::initializer_list<value_type> items) {
    for (const auto& [key, value] : items) set(key, value);
  }

  /// Inserts or replaces. Returns whether the key is new.
  bool set(Key key, Value value) {
    const auto [position, is_new] = index_.try_emplace(key, items_.size());
    if (is_new) {
      items_.emplace_back(std::move(key), std::move(value));
    } else {
      items_[position->second].second = std::move(value);
    }
    return is_new;
  }

  /// Returns the key's value, or null if the key is absent.
  [[nodiscard]] const Value* find(const Key& key) const {
    const auto position = index_.find(key);
    return position == index_.end() ? nullptr : &items_[position->second].second;
  }

  /// Returns the key's value. Throws Error if the key is absent.
  [[nodiscard]] const Value& at(const Key& key) const {
    const Value* value = find(key);
    if (value == nullptr) detail::fail("there is no entry named '", key, "'");
    return *value;
  }

  /// Does what at() does, so it never inserts.
  [[nodiscard]] const Value& operator[](const Key& key) const { return at(key); }

  /// Whether the key has an entry.
  [[nodiscard]] bool contains(const Key& key) const { return index_.contains(key); }
  /// The number of entries.
  [[nodiscard]] std::size_t size() const { return items_.size(); }
  /// Whether there is no entry.
  [[nodiscard]] bool empty() const { return items_.empty(); }
  /// The entry that was inserted first.
  [[nodiscard]] const_iterator begin() const { return items_.begin(); }
  /// One past the entry that was inserted last.
  [[nodiscard]] const_iterator end() const { return items_.end(); }

  /// Whether both have the same entries, in any order.
  friend bool operator==(const OrderedMap& a, const OrderedMap& b) {
    return a.size() == b.size() && std::all_of(a.begin(), a.end(), [&](const value_type& item) {
             const Value* other = b.find(item.first);
             return other != nullptr && *other == item.second;
           });
  }

 private:
  std::vector<value_type> items_;
  std::unordered_map<Key, std::size_t> index_;
};

}  // namespace bigtorch
