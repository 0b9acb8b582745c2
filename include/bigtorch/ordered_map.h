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
  using key_type = Key;
  using mapped_type = Value;
  using value_type = std::pair<Key, Value>;
  using const_iterator = typename std::vector<value_type>::const_iterator;

  OrderedMap() = default;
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

  /// Null if the key is absent.
  [[nodiscard]] const Value* find(const Key& key) const {
    const auto position = index_.find(key);
    return position == index_.end() ? nullptr : &items_[position->second].second;
  }

  [[nodiscard]] const Value& at(const Key& key) const {
    const Value* value = find(key);
    if (value == nullptr) detail::fail("there is no entry named '", key, "'");
    return *value;
  }

  /// As at(): it never inserts.
  [[nodiscard]] const Value& operator[](const Key& key) const { return at(key); }

  [[nodiscard]] bool contains(const Key& key) const { return index_.contains(key); }
  [[nodiscard]] std::size_t size() const { return items_.size(); }
  [[nodiscard]] bool empty() const { return items_.empty(); }
  [[nodiscard]] const_iterator begin() const { return items_.begin(); }
  [[nodiscard]] const_iterator end() const { return items_.end(); }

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
