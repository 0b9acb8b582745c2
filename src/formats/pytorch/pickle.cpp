// Runs a pickle's opcodes on a stack, as Python does, but only ever builds plain data.

#include "formats/pytorch/pickle.h"

#include <charconv>

#include "formats/pytorch/pickle_opcodes.h"

namespace bigtorch::detail {

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, Cursor& in, std::int64_t allowance)
      : pickle_(pickle),
        in_(in),
        budget_(allowance * kMostMemory - std::ssize(in.rest())),
        steps_left_(allowance * kMostSteps) {}

  Value run() {
    for (auto opcode = in_.number<Opcode>(); opcode != Opcode::kStop;
         opcode = in_.number<Opcode>()) {
      if (--steps_left_ < 0) refuse("has too many opcodes");
      if (!push_scalar(opcode) && !push_string(opcode) && !build_container(opcode) &&
          !build_object(opcode) && !manage_stack(opcode)) {
        refuse(text("has the unknown opcode ", static_cast<int>(opcode)));
      }
    }
    return pop();
  }

 private:
  using Opcode = PickleOpcode;

  /// The memory for the pickle and all that is built from it. It is enough for 150,000 tensors in
  /// one file.
  static constexpr std::int64_t kMostMemory = 168 << 20;
  static constexpr std::int64_t kMostSteps = 20'000'000;
  static constexpr std::int64_t kValueBytes = sizeof(Value);

  // Each of the next five functions runs the opcodes of one kind, and returns false for any other.

  bool push_scalar(Opcode opcode) {
    switch (opcode) {
      case Opcode::kNone:
        return push({});
      case Opcode::kNewTrue:
        return push({Kind::kInteger, 1});
      case Opcode::kNewFalse:
        return push({Kind::kInteger, 0});
      case Opcode::kBinInt1:
        return push({Kind::kInteger, in_.number<std::uint8_t>()});
      case Opcode::kBinInt2:
        return push({Kind::kInteger, in_.number<std::uint16_t>()});
      case Opcode::kBinInt:
        return push({Kind::kInteger, in_.number<std::int32_t>()});
      case Opcode::kInt:
      case Opcode::kLong:
        return push(decimal(in_.line()));
      case Opcode::kLong1:
        return push(twos_complement(in_.take(in_.number<std::uint8_t>())));
      case Opcode::kLong4:
        return push(twos_complement(in_.take(in_.number<std::uint32_t>())));
      case Opcode::kBinFloat:
        return push(skipped(in_.take(8)));
      case Opcode::kFloat:
      case Opcode::kPersId:
        return push(skipped(in_.line()));
      case Opcode::kExt1:
        return push(skipped(in_.take(1)));
      case Opcode::kExt2:
        return push(skipped(in_.take(2)));
      case Opcode::kExt4:
        return push(skipped(in_.take(4)));
      default:
        return false;
    }
  }

  bool push_string(Opcode opcode) {
    switch (opcode) {
      case Opcode::kShortBinString:
      case Opcode::kShortBinBytes:
      case Opcode::kShortBinUnicode:
        return push(string(in_.take(in_.number<std::uint8_t>())));
      case Opcode::kBinString:
      case Opcode::kBinBytes:
      case Opcode::kBinUnicode:
        return push(string(in_.take(in_.number<std::uint32_t>())));
      case Opcode::kBinUnicode8:
      case Opcode::kBinBytes8:
      case Opcode::kByteArray8:
        return push(string(in_.take(in_.number<std::uint64_t>())));
      case Opcode::kString:
      case Opcode::kUnicode:
        return push(string(in_.line()));
      default:
        return false;
    }
  }

  bool build_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::kEmptyTuple:
      case Opcode::kEmptyList:
      case Opcode::kEmptySet:
        return push(node(Kind::kSequence, 0));
      case Opcode::kEmptyDict:
        return push(node(Kind::kDict, 0));
      case Opcode::kTuple1:
        return push(node(Kind::kSequence, 1));
      case Opcode::kTuple2:
        return push(node(Kind::kSequence, 2));
      case Opcode::kTuple3:
        return push(node(Kind::kSequence, 3));
      case Opcode::kTuple:
      case Opcode::kList:
      case Opcode::kFrozenSet:
        return push(node(Kind::kSequence, since_mark()));
      case Opcode::kDict:
        return push(node(Kind::kDict, since_mark()));
      case Opcode::kAppend:
        return extend(1, Kind::kSequence);
      case Opcode::kAppends:
      case Opcode::kAddItems:
        return extend(since_mark(), Kind::kSequence);
      case Opcode::kSetItem:
        return extend(2, Kind::kDict);
      case Opcode::kSetItems:
        return extend(since_mark(), Kind::kDict);
      default:
        return false;
    }
  }

  bool build_object(Opcode opcode) {
    switch (opcode) {
      case Opcode::kGlobal:
        push(string(in_.line()));
        push(string(in_.line()));
        [[fallthrough]];
      case Opcode::kStackGlobal:
        return push(node(Kind::kGlobal, 2));
      case Opcode::kNewObjEx:
        // The arguments and the keyword arguments are kept as a pair.
        push(node(Kind::kSequence, 2));
        [[fallthrough]];
      case Opcode::kReduce:
      case Opcode::kNewObj:
        return push({}) && push(node(Kind::kObject, kObjectHead));
      case Opcode::kInst:
        in_.line();
        in_.line();
        [[fallthrough]];
      case Opcode::kObj:
        return make_python2_instance();
      case Opcode::kBuild:
        return set_state();
      case Opcode::kBinPersId:
        return make_persistent();
      default:
        return false;
    }
  }

  bool manage_stack(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProto:
        return in_.number<std::uint8_t>() <= 5;
      case Opcode::kFrame:
        return !in_.take(8).empty();
      case Opcode::kMark:
        charge(marks_.size() < deepest_mark_ ? 0 : 8);
        marks_.push_back(stack_.size());
        deepest_mark_ = std::max(deepest_mark_, marks_.size());
        return true;
      case Opcode::kPop:
        return drop(!marks_.empty() && marks_.back() == stack_.size() ? since_mark() : 1);
      case Opcode::kPopMark:
        return drop(since_mark());
      case Opcode::kDup:
        return push(top());
      case Opcode::kBinPut:
        return remember(in_.number<std::uint8_t>());
      case Opcode::kLongBinPut:
        return remember(in_.number<std::uint32_t>());
      case Opcode::kPut:
        return remember(decimal(in_.line()).number);
      case Opcode::kMemoize:
        return remember(std::ssize(memo_));
      case Opcode::kBinGet:
        return recall(in_.number<std::uint8_t>());
      case Opcode::kLongBinGet:
        return recall(in_.number<std::uint32_t>());
      case Opcode::kGet:
        return recall(decimal(in_.line()).number);
      default:
        return false;
    }
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    fail<CheckpointError>(in_.origin(), " is damaged: its pickle ", cause);
  }

  /// Counts memory against the limit before it is allocated.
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

  /// Makes a container, and moves the top `count` values into it.
  Value node(Kind kind, std::size_t count) {
    require(count);
    // The vector, its share of the deque, and the allocator's header on its block.
    charge(26 + (count > 0 ? 16 : 0) + static_cast<std::int64_t>(count) * kValueBytes);
    pickle_.nodes_.emplace_back(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    drop(count);
    return {kind, std::ssize(pickle_.nodes_) - 1};
  }

  /// Adds the top `count` values to the container below them. An object keeps them as keys and
  /// values, as an OrderedDict needs, and what is appended to it gets its position as its key.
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
    } else if (target.kind == Kind::kObject) {
      charge(16 + 6 * static_cast<std::int64_t>(count) * kValueBytes);
      auto& items = pickle_.nodes_[target.number];
      for (auto value = first; value != stack_.end(); ++value) {
        const auto position = static_cast<std::int64_t>((items.size() - kObjectHead) / 2);
        items.insert(items.end(), {Value{Kind::kInteger, position}, *value});
      }
    }
    return drop(count);
  }

  /// Its class is not recorded, but its arguments and state may hold tensors.
  bool make_python2_instance() {
    const Value arguments = node(Kind::kSequence, since_mark());
    return push({}) && push(arguments) && push({}) && push(node(Kind::kObject, kObjectHead));
  }

  bool set_state() {
    const Value state = pop();
    if (top().kind == Kind::kObject) pickle_.nodes_[top().number][2] = state;
    return true;
  }

  bool make_persistent() {
    if (top().kind == Kind::kString) push(node(Kind::kSequence, 1));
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
  std::int64_t steps_left_;
  std::deque<Value> stack_;
  std::deque<std::size_t> marks_;
  std::deque<Value> memo_;
  std::size_t tallest_ = 0;
  std::size_t deepest_mark_ = 0;
};

Pickle::Pickle(Cursor& in, std::int64_t allowance) { root_ = Machine(*this, in, allowance).run(); }

Pickle::Value Pickle::attribute(Value object, std::string_view name) const {
  constexpr std::size_t kMostSearched = 16;
  const auto fields = pairs(object.kind == Kind::kObject ? item(object, 2) : Value());
  for (std::size_t i = 0; i + 1 < std::min(fields.size(), 2 * kMostSearched); i += 2) {
    if (string(fields[i]) == name) return fields[i + 1];
  }
  return {};
}

}  // namespace bigtorch::detail
