#include "formats/json/json.h"

#include <limits>

#include "formats/json/strict.h"

namespace bigtorch::detail {
namespace {

class JsonWalker : public nlohmann::json::json_sax_t {
 public:
  using Visit = std::function<void(const JsonPath&, const JsonValue&)>;
  using Kind = JsonValue::Kind;

  JsonWalker(const std::string& origin, const Visit& visit) : origin_(origin), visit_(visit) {}

  bool null() override { return emit({Kind::kNull}); }
  bool boolean(bool /*value*/) override { return emit({}); }
  bool number_integer(std::int64_t /*value*/) override { return emit({}); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return emit({}); }
  bool binary(binary_t& /*value*/) override { return emit({}); }
  bool string(std::string& text) override { return emit({Kind::kString, text}); }
  bool number_unsigned(std::uint64_t value) override {
    if (value > std::numeric_limits<std::int64_t>::max()) return emit({});
    return emit({Kind::kCount, {}, static_cast<std::int64_t>(value)});
  }
  bool start_object(std::size_t /*size*/) override { return enter(Kind::kObject); }
  bool start_array(std::size_t /*size*/) override { return enter(Kind::kArray); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const std::string_view what = error.what();
    fail<CheckpointError>(origin_, " is not valid JSON at byte ", position, ": ",
                          what.substr(what.find(']') + 2, 200));
  }

 private:
  static constexpr std::size_t kMostDepth = 32;

  bool emit(const JsonValue& value) {
    if (path_.empty() && value.kind != Kind::kObject)
      fail<CheckpointError>(origin_, " is not a JSON object");
    if (!path_.empty()) visit_(path_, value);
    return true;
  }

  bool enter(Kind kind) {
    if (path_.size() == kMostDepth)
      fail<CheckpointError>(origin_, " nests more than ", kMostDepth, " levels deep");
    emit({kind});
    path_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    return true;
  }

  const std::string& origin_;
  const Visit& visit_;
  JsonPath path_;
};

}  // namespace

void walk_json(std::string_view text, const std::string& origin,
               const std::function<void(const JsonPath&, const JsonValue&)>& visit) {
  JsonWalker walker(origin, visit);
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &walker);
}

nlohmann::json parse_python_json(std::string_view text, const std::string& origin) {
  const std::string strict = to_strict_json(text);
  // This limits the depth, and says where the text is wrong.
  walk_json(strict, origin, [](const JsonPath& /*path*/, const JsonValue& /*value*/) {});
  return nlohmann::json::parse(strict);
}

std::int64_t json_int(const nlohmann::json& number) {
  if (!number.is_number_integer())
    fail("a ", number.type_name(), " is not the int that it must be");
  return number.get<std::int64_t>();
}

nlohmann::json parse_bounded_json(std::string_view text) {
  constexpr int kMostDepth = 256;
  constexpr std::int64_t kMostValues = 16'000'000;
  std::int64_t depth = 0;
  std::int64_t values = 0;
  bool in_string = false;
  for (const char *at = text.data(), *end = at + text.size(); at < end; ++at) {
    if (*at == '"') in_string = !in_string;
    if (in_string) {
      if (*at == '\\' && at + 1 < end) ++at;
      continue;
    }
    const bool opens = *at == '[' || *at == '{';
    if (*at == ']' || *at == '}') --depth;
    if (opens && ++depth > kMostDepth) fail("it nests more than ", kMostDepth, " levels deep");
    if ((opens || *at == ',') && ++values > kMostValues)
      fail("it has more than ", grouped(kMostValues), " JSON values");
  }
  return nlohmann::json::parse(text.data(), text.data() + text.size());
}

std::string dump_json(const nlohmann::json& json, int indent) {
  try {
    return json.dump(indent);
  } catch (const nlohmann::json::type_error& error) {
    fail("a name cannot be written as JSON: ", error.what());
  }
}

}  // namespace bigtorch::detail
