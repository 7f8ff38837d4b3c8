#include "cache/store.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <optional>
#include <thread>

#include "cache/key.hpp"
#include "tests/cache/disk.hpp"

namespace moejit::cache {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::optional<std::string> entry(const Store& store, std::string_view key) {
  std::optional<std::string> found;
  store.find_entry(key, [&](std::string_view payload) { return (found = payload).has_value(); });
  return found;
}

class StoreTest : public testing::Test {
 protected:
  Store open(Layers layers) { return {std::move(layers), warnings_into(warnings)}; }

  ScratchFolder scratch;
  const fs::path root = scratch.path() / "a cache";
  std::vector<std::string> warnings;
  const Store store = open({.writable = root});
};

TEST(Digest, TellsApartWhereThePartsAreCut) {
  EXPECT_EQ(digest_of("ab", "c"), digest_of("ab", "c"));
  EXPECT_NE(digest_of("ab", "c"), digest_of("a", "bc"));
  EXPECT_NE(digest_of("ab"), digest_of("ab", ""));
  EXPECT_THAT(digest_of("ab"), testing::MatchesRegex("[0-9a-f]{32}"));
}

TEST_F(StoreTest, ReturnsAnyBytesThatWerePublished) {
  const std::string payload("\n\0\r\n\xFF", 5);
  EXPECT_EQ(entry(store, "key"), std::nullopt);
  EXPECT_TRUE(store.publish_entry("key", payload));
  EXPECT_EQ(entry(store, "key"), payload);
  EXPECT_TRUE(store.publish_file("records/deep/er.json", "{}"));
  EXPECT_EQ(contents_of(root / "records/deep/er.json"), "{}");
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(StoreTest, ANewFileNeverReplacesAnother) {
  EXPECT_TRUE(store.publish_new_file("file", "first"));
  EXPECT_TRUE(store.publish_new_file("file", "second"));
  EXPECT_THAT(files_under(root), ElementsAre(root / "file"));
  EXPECT_EQ(contents_of(root / "file"), "first");
}

TEST_F(StoreTest, EveryCutAndEveryFlippedBitIsAMiss) {
  store.publish_entry("key", "payload");
  const fs::path file = files_under(root).at(0);
  const std::string whole = contents_of(file);
  for (std::size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string flipped = whole;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    overwrite(file, flipped);
    EXPECT_EQ(entry(store, "key"), std::nullopt) << "bit " << bit;
    overwrite(file, whole.substr(0, bit / 8));
    EXPECT_EQ(entry(store, "key"), std::nullopt) << "length " << bit / 8;
  }
}

TEST_F(StoreTest, WhatIsNotASmallRegularFileIsAMiss) {
  store.publish_entry("key", "payload");
  const fs::path file = files_under(root).at(0);
  fs::resize_file(file, 1ULL << 36);
  EXPECT_EQ(entry(store, "key"), std::nullopt);
  fs::remove(file);
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_EQ(entry(store, "key"), std::nullopt);
  fs::remove(file);
  fs::create_symlink(root / "gone", file);
  EXPECT_EQ(entry(store, "key"), std::nullopt);
}

TEST_F(StoreTest, ADamagedOrRefusedCopyGivesWayToTheNextLayer) {
  const fs::path shipped = scratch.path() / "shipped";
  open({.writable = shipped}).publish_entry("key", "shipped");
  store.publish_entry("key", "local");
  const Store layered = open({.writable = root, .read_only = {scratch.path() / "missing", shipped}});
  EXPECT_EQ(entry(layered, "key"), "local");
  EXPECT_TRUE(layered.find_entry("key", [](std::string_view payload) { return payload == "shipped"; }));
  overwrite(files_under(root).at(0), "");
  EXPECT_EQ(entry(layered, "key"), "shipped");
}

TEST_F(StoreTest, AReaderNeverSeesHalfAFile) {
  const std::string versions[] = {std::string(100'000, 'a'), std::string(300, 'b')};
  store.publish_file("file", versions[0]);
  std::atomic<bool> writing = true;
  const std::jthread writer([&] {
    for (int round = 0; round < 60; ++round) store.publish_file("file", versions[round % 2]);
    writing = false;
  });
  do {
    ASSERT_TRUE(
        store.find_file("file", [&](std::string_view bytes) { return bytes == versions[0] || bytes == versions[1]; }));
  } while (writing);
}

TEST_F(StoreTest, AFailedRenameIsOneWarningAndLeavesNoFile) {
  fs::create_directories(root / "file" / "in the way");
  EXPECT_FALSE(store.publish_file("file", "bytes"));
  EXPECT_FALSE(store.publish_file("file", "bytes"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(root / "file")));
  EXPECT_THAT(files_under(root), IsEmpty());
}

TEST_F(StoreTest, RunningOutOfSpaceKeepsTheOldEntry) {
  store.publish_entry("key", "old");
  EXPECT_TRUE(succeeds(start_child([&] {
    const rlimit limit{4096, 4096};
    std::signal(SIGXFSZ, SIG_IGN);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_FALSE(store.publish_entry("key", std::string(10'000, 'x')));
    EXPECT_EQ(warnings.size(), 1U);
  })));
  EXPECT_EQ(entry(store, "key"), "old");
  EXPECT_EQ(files_under(root).size(), 1U);
}

TEST_F(StoreTest, WithNoWritableLayerItWarnsOnce) {
  const Store nowhere = open({});
  EXPECT_FALSE(nowhere.publish_entry("one", "bytes"));
  EXPECT_FALSE(nowhere.publish_entry("two", "bytes"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("MOEJIT_CACHE_DIR")));
}

TEST_F(StoreTest, TheDefaultCacheIsPrivateOrUnused) {
  const Layers layers{.writable = root / "moejit", .must_be_private = true};
  EXPECT_EQ(entry(open(layers), "key"), std::nullopt);
  EXPECT_FALSE(fs::exists(root));
  EXPECT_TRUE(open(layers).publish_entry("key", "code"));
  EXPECT_EQ(fs::status(layers.writable).permissions() & fs::perms::all, fs::perms::owner_all);
  EXPECT_EQ(entry(open(layers), "key"), "code");

  fs::permissions(layers.writable, fs::perms::all);
  const Store exposed = open(layers);
  EXPECT_EQ(entry(exposed, "key"), std::nullopt);
  EXPECT_FALSE(exposed.publish_entry("key", "code"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("another user can write")));
}

}  // namespace
}  // namespace moejit::cache
