#include "support/models.h"

namespace bigtorch {

TEST(Maps, CheckDeviceMap) {
  const ModelForTest model;
  EXPECT_NO_THROW(check_device_map(model, {{"", 0}}));
  EXPECT_ERROR(check_device_map(model, {{"linear1", 0}, {"linear2", 1}}), "batchnorm.weight");
  EXPECT_NO_THROW(check_device_map(model, {{"linear1", 0}, {"linear2", 1}, {"batchnorm", 1}}));
}

TEST(Maps, AKeyThatNamesNothingGetsTheNearestName) {
  EXPECT_ERROR(check_device_map(ModelForTest(), {{"", "cpu"}, {"batchnrom", 0}}), "'batchnrom'",
               "'batchnorm'");
}

TEST(Maps, CleanDeviceMap) {
  EXPECT_EQ(clean_device_map({{"a", 0}, {"b", 0}, {"c", 0}}), (DeviceMap{{"", 0}}));
  EXPECT_EQ(clean_device_map({{"a.x", 0}, {"a.y", 0}, {"b.x", 1}, {"b.y", 1}, {"c", 1}}),
            (DeviceMap{{"a", 0}, {"b", 1}, {"c", 1}}));
  EXPECT_EQ(clean_device_map({{"a.x", 0},
                              {"a.y", 0},
                              {"b.x.0", 1},
                              {"b.x.1", 1},
                              {"b.y.0", 2},
                              {"b.y.1", 2},
                              {"c", 2}}),
            (DeviceMap{{"a", 0}, {"b.x", 1}, {"b.y", 2}, {"c", 2}}));
}

TEST(Maps, JsonIsWhatPythonDumps) {
  const DeviceMap map{{"b", "cuda:1"}, {"a\"", "cpu"}, {"", "disk"}};
  EXPECT_EQ(to_json(map), R"({"b": 1, "a\"": "cpu", "": "disk"})");
  EXPECT_EQ(device_map_from_json(to_json(map)), map);
  EXPECT_ERROR(device_map_from_json(R"({"a": [0]})"), "'a'");
  EXPECT_ERROR(device_map_from_json(R"({"a": 0, "a": 1})"), "twice");
}

}  // namespace bigtorch
