// The opcodes are those that Python's pickletools module documents.

#include "formats/pickle.h"

#include <charconv>

namespace bigtorch::detail {

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, Cursor& in)
      : pickle_(pickle), in_(in), budget_(kMostMemory - std::ssize(in.rest())) {}

  Value run() {
    for (auto opcode = in_.number<std::uint8_t>(); opcode != '.';
         opcode = in_.number<std::uint8_t>()) {
      if (++steps_ > kMostSteps) refuse("has too many opcodes");
      if (!push_scalar(opcode) && !push_string(opcode) && !build_container(opcode) &&
          !build_object(opcode) && !manage(opcode)) {
        refuse(text("has the unknown opcode ", int{opcode}));
      }
    }
    return pop();
  }

 private:
  /// For the bytes and all that is built from them: enough for 150,000 tensors in one file.
  static constexpr std::int64_t kMostMemory = 168 << 20;
  static constexpr std::int64_t kMostSteps = 20'000'000;
  static constexpr std::int64_t kValueBytes = sizeof(Value);

  bool push_scalar(std::uint8_t opcode) {
    switch (opcode) {
      case 'N':
        return push({});
      case 0x88:
        return push({Kind::kInteger, 1});
      case 0x89:
        return push({Kind::kInteger, 0});
      case 'K':
        return push({Kind::kInteger, in_.number<std::uint8_t>()});
      case 'M':
        return push({Kind::kInteger, in_.number<std::uint16_t>()});
      case 'J':
        return push({Kind::kInteger, in_.number<std::int32_t>()});
      case 'I':
      case 'L':
        return push(decimal(in_.line()));
      case 0x8a:
        return push(twos_complement(in_.take(in_.number<std::uint8_t>())));
      case 0x8b:
        return push(twos_complement(in_.take(in_.number<std::uint32_t>())));
      case 'G':
        return push(skipped(in_.take(8)));
      case 'F':
      case 'P':
        return push(skipped(in_.line()));
      case 0x82:
        return push(skipped(in_.take(1)));
      case 0x83:
        return push(skipped(in_.take(2)));
      case 0x84:
        return push(skipped(in_.take(4)));
      default:
        return false;
    }
  }

  bool push_string(std::uint8_t opcode) {
    switch (opcode) {
      case 'U':
      case 'C':
      case 0x8c:
        return push(string(in_.take(in_.number<std::uint8_t>())));
      case 'T':
      case 'B':
      case 'X':
        return push(string(in_.take(in_.number<std::uint32_t>())));
      case 0x8d:
      case 0x8e:
      case 0x96:
        return push(string(in_.take(in_.number<std::uint64_t>())));
      case 'S':
      case 'V':
        return push(string(in_.line()));
      default:
        return false;
    }
  }

  bool build_container(std::uint8_t opcode) {
    switch (opcode) {
      case ')':
      case ']':
      case 0x8f:
        return push(node(Kind::kSequence, 0));
      case '}':
        return push(node(Kind::kDict, 0));
      case 0x85:
      case 0x86:
      case 0x87:
        return push(node(Kind::kSequence, opcode - 0x84));
      case 't':
      case 'l':
      case 0x91:
        return push(node(Kind::kSequence, since_mark()));
      case 'd':
        return push(node(Kind::kDict, since_mark()));
      case 'a':
        return extend(1, Kind::kSequence);
      case 'e':
      case 0x90:
        return extend(since_mark(), Kind::kSequence);
      case 's':
        return extend(2, Kind::kDict);
      case 'u':
        return extend(since_mark(), Kind::kDict);
      default:
        return false;
    }
  }

  bool build_object(std::uint8_t opcode) {
    switch (opcode) {
      case 'c':
        push(string(in_.line()));
        push(string(in_.line()));
        [[fallthrough]];
      case 0x93:
        return push(node(Kind::kGlobal, 2));
      case 0x92:
        pop();
        [[fallthrough]];
      case 'R':
      case 0x81:
        return push({}) && push(node(Kind::kObject, kObjectHead));
      case 'i':
        in_.line();
        in_.line();
        [[fallthrough]];
      case 'o':
        return drop(since_mark()) && push({});
      case 'b':
        return set_state();
      case 'Q':
        return make_persistent();
      default:
        return false;
    }
  }

  bool manage(std::uint8_t opcode) {
    switch (opcode) {
      case 0x80:
        return in_.number<std::uint8_t>() <= 5;
      case 0x95:
        return !in_.take(8).empty();
      case '(':
        charge(marks_.size() < deepest_mark_ ? 0 : 8);
        marks_.push_back(stack_.size());
        deepest_mark_ = std::max(deepest_mark_, marks_.size());
        return true;
      case '0':
        return drop(!marks_.empty() && marks_.back() == stack_.size() ? since_mark() : 1);
      case '1':
        return drop(since_mark());
      case '2':
        return push(top());
      case 'q':
        return remember(in_.number<std::uint8_t>());
      case 'r':
        return remember(in_.number<std::uint32_t>());
      case 'p':
        return remember(decimal(in_.line()).number);
      case 0x94:
        return remember(std::ssize(memo_));
      case 'h':
        return recall(in_.number<std::uint8_t>());
      case 'j':
        return recall(in_.number<std::uint32_t>());
      case 'g':
        return recall(decimal(in_.line()).number);
      default:
        return false;
    }
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    fail<CheckpointError>(in_.origin(), " is damaged: its pickle ", cause);
  }

  void charge(std::int64_t bytes) {
    if ((budget_ -= bytes) < 0)
      fail<CheckpointError>(in_.origin(), " has a pickle of too many objects: save it in shards");
  }

  static Value skipped(std::string_view /*bytes*/) { return {}; }

  static Value decimal(std::string_view digits) {
    Value value{Kind::kInteger};
    return std::from_chars(digits.data(), digits.data() + digits.size(), value.number).ec ==
                   std::errc()
               ? value
               : Value();
  }

  static Value twos_complement(std::string_view bytes) {
    if (bytes.size() > sizeof(std::int64_t)) return {};
    Value value{Kind::kInteger,
                !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0};
    std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(&value.number));
    return value;
  }

  Value string(std::string_view text) {
    charge(sizeof(std::string_view));
    pickle_.strings_.push_back(text);
    return {Kind::kString, std::ssize(pickle_.strings_) - 1};
  }

  bool push(Value value) {
    if (stack_.size() == tallest_) charge(kValueBytes + 1);
    stack_.push_back(value);
    tallest_ = std::max(tallest_, stack_.size());
    return true;
  }

  void require(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count)
      refuse("takes more than its stack holds");
  }

  Value& top() {
    require(1);
    return stack_.back();
  }

  Value pop() {
    const Value value = top();
    stack_.pop_back();
    return value;
  }

  bool drop(std::size_t count) {
    require(count);
    stack_.resize(stack_.size() - count);
    return true;
  }

  /// Removes the last mark, and returns how many values lie above it.
  std::size_t since_mark() {
    if (marks_.empty()) refuse("lacks a mark");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  /// Takes the top `count` values as its items.
  Value node(Kind kind, std::size_t count) {
    require(count);
    charge(26 + (count > 0 ? 16 : 0) + static_cast<std::int64_t>(count) * kValueBytes);
    pickle_.nodes_.emplace_back(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    drop(count);
    return {kind, std::ssize(pickle_.nodes_) - 1};
  }

  /// An object keeps the keys set on it, as an OrderedDict needs. What is appended to it is
  /// dropped.
  bool extend(std::size_t count, Kind kind) {
    require(count + 1);
    const auto first = stack_.end() - static_cast<std::ptrdiff_t>(count);
    const Value target = *(first - 1);
    if (kind == Kind::kDict && count % 2 != 0) refuse("has a key without a value");
    if (target.kind == kind || (kind == Kind::kDict && target.kind == Kind::kObject)) {
      // A vector that grows holds its old and its new block at once.
      charge(16 + 3 * static_cast<std::int64_t>(count) * kValueBytes);
      auto& items = pickle_.nodes_[target.number];
      items.insert(items.end(), first, stack_.end());
    }
    return drop(count);
  }

  bool set_state() {
    const Value state = pop();
    if (top().kind == Kind::kObject) pickle_.nodes_[top().number][2] = state;
    return true;
  }

  bool make_persistent() {
    Value& id = top();
    if (id.kind != Kind::kSequence) return true;
    id.kind = Kind::kPersistent;
    charge(3 * kValueBytes);
    pickle_.persistent_ids_.push_back(id);
    return true;
  }

  bool remember(std::int64_t index) {
    if (index < 0 || index > UINT32_MAX) refuse("has a bad memo index");
    if (index >= std::ssize(memo_)) {
      charge((index + 1 - std::ssize(memo_)) * (kValueBytes + 1));
      memo_.resize(index + 1);
    }
    memo_[index] = top();
    return true;
  }

  bool recall(std::int64_t index) {
    if (index < 0 || index >= std::ssize(memo_)) refuse("refers to an object that it never made");
    return push(memo_[index]);
  }

  Pickle& pickle_;
  Cursor& in_;
  std::int64_t budget_;
  std::int64_t steps_ = 0;
  std::deque<Value> stack_;
  std::deque<std::size_t> marks_;
  std::deque<Value> memo_;
  std::size_t tallest_ = 0;
  std::size_t deepest_mark_ = 0;
};

Pickle::Pickle(Cursor& in) { root_ = Machine(*this, in).run(); }

}  // namespace bigtorch::detail
