#include "cache/size.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <thread>

#include "cache/entry.hpp"
#include "cache/key.hpp"
#include "cache/store.hpp"
#include "tests/cache/disk.hpp"

namespace moejit::cache {
namespace {

namespace fs = std::filesystem;

std::string key_for(int number) { return digest_of(fmt::to_string(number)); }

void set_times(const fs::path& file, std::time_t read, std::time_t written) {
  const timespec times[] = {{read, 0}, {written, 0}};
  ASSERT_EQ(utimensat(AT_FDCWD, file.c_str(), times, 0), 0);
}

TEST(Size, IsReadAsPeopleWriteIt) {
  EXPECT_EQ(parse_size("0"), 0U);
  EXPECT_EQ(parse_size("4096"), 4096U);
  EXPECT_EQ(parse_size("10MB"), 10'000'000U);
  EXPECT_EQ(parse_size("1.5 gib"), 3U << 29);
  EXPECT_EQ(parse_size("2G"), 2U << 30);
  EXPECT_EQ(parse_size("500Mi"), 500U << 20);
  EXPECT_EQ(parse_size("None"), no_limit);
  for (const char* bad : {"", "MB", "-1", "1,5G", "nan", "inf", "1e3", "5 lb", "5Mbit", "9999999T"}) {
    EXPECT_EQ(parse_size(bad), std::nullopt) << bad;
  }
}

TEST(Size, PruningGoesByLastUseAndTakesOnlyWhatIsOurs) {
  const ScratchFolder scratch;
  const fs::path& root = scratch.path();
  const auto entry = [&](int number) { return root / entry_name(key_for(number)); };
  const Store store({.writable = root}, discard_log);
  for (int number = 0; number < 4; ++number) {
    store.publish_entry(key_for(number), "cubin");
    set_times(entry(number), number == 0 ? 500 : 0, 100 + number);
  }
  store.publish_file("records/1.json", "{}");
  const fs::path abandoned = entry(4).native() + ".0123456789abcdef.tmp";
  const fs::path being_written = entry(5).native() + ".0123456789abcdef.tmp";
  std::vector<fs::path> others{root / "records/1.json", being_written, entry(6), root / "entries/notes",
                               root / "a.tmp"};
  for (const fs::path& file : {abandoned, being_written}) overwrite(file, "moejit-entry 1 ");
  for (const fs::path& file : {others[2], others[3], others[4]}) overwrite(file, "the user's own");
  for (const fs::path& file : {abandoned, others[0], others[2], others[3], others[4]}) set_times(file, 1, 1);
  fs::create_symlink(root / "a.tmp", others.emplace_back(entry(7)));

  EXPECT_EQ(prune(root, std::uint64_t{3} * 4096, {key_for(1)}).removed, 3);
  EXPECT_TRUE(fs::exists(entry(0)) && fs::exists(entry(1)));
  prune(root, 0);
  EXPECT_THAT(files_under(root), testing::UnorderedElementsAreArray(others));
}

TEST(Size, AThousandVariantsStayUnderTheLimitWhileAnotherReads) {
  const ScratchFolder scratch;
  const Layers layers{.writable = scratch.path(), .limit = 1'000'000};
  const auto payload = [](int number) { return std::string(10'000 + number, 'x'); };
  std::vector<std::string> warnings;
  const std::jthread reader([&](const std::stop_token& stop) {
    const Store store(layers, [](LogLevel, std::string_view message) { ADD_FAILURE() << message; });
    for (int number = 0; !stop.stop_requested(); number = (number + 1) % 1000) {
      store.find_entry(key_for(number), [&](std::string_view bytes) {
        EXPECT_EQ(bytes, payload(number));
        return true;
      });
    }
  });
  for (int number = 0; number < 1000;) {
    const Store plan(layers, warnings_into(warnings));
    for (const int end = number + 20; number < end; ++number) plan.publish_entry(key_for(number), payload(number));
    ASSERT_LE(files_under(scratch.path()).size() * counted_size(10'000), layers.limit);
  }
  EXPECT_GT(entries_size(scratch.path()), layers.limit * 8 / 10);
  EXPECT_THAT(warnings, testing::IsEmpty());

  Store({.writable = scratch.path(), .limit = 1000}, warnings_into(warnings)).publish_entry(key_for(0), payload(0));
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("raise MOEJIT_CACHE_LIMIT")));
}

}  // namespace
}  // namespace moejit::cache
