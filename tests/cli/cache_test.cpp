// `moejit cache`.
#include "cache/bundle.hpp"
#include "cache/entry.hpp"
#include "tests/cli/program.hpp"
#include "tests/cli/records.hpp"

namespace moejit {
namespace {

namespace fs = std::filesystem;

class CacheCommand : public Cli {
 protected:
  CacheCommand() {
    overwrite(root / "tuned.json", record_text(tuned_config));
    kernels = report("build --records tuned.json --max-tokens 1 --no-extras --cache built")["compiled"];
    report("cache export bundle.tar.gz --cache built");
    record = files_under(root / "built/records").at(0).lexically_relative(root / "built");
  }

  [[nodiscard]] cache::Files files_of(const std::string& name) const {
    cache::Files files;
    for (const fs::path& file : files_under(root / name))
      files[file.lexically_relative(root / name)] = contents_of(file);
    return files;
  }

  const fs::path root = folder.path();
  int kernels = 0;
  std::string record;
};

TEST_F(CacheCommand, ABundleCarriesTheCacheAndIsTheSameEveryTime) {
  overwrite(root / "built/entries/notes.txt", "not ours");
  report("build --records tuned.json --max-tokens 1 --no-extras --cache again");
  for (const char* source : {"built", "again"}) {
    report(fmt::format("cache export second.tar.gz --cache {}", source));
    EXPECT_EQ(contents_of(root / "second.tar.gz"), contents_of(root / "bundle.tar.gz"));
  }
  EXPECT_EQ(report("cache import bundle.tar.gz --cache new/place/")["kernels"], kernels);
  EXPECT_EQ(files_of("new/place"), files_of("again"));
  EXPECT_EQ(report("cache import bundle.tar.gz --cache new/place")["unchanged"], kernels + 1);

  variables = "MOEJIT_CACHE_PATH=new/place";
  const json layer = report("cache list")["layers"].at(0);
  EXPECT_EQ(layer["kernels"].size(), kernels);
  EXPECT_EQ(layer["kernels"][0]["arch"], "sm_90a");
  EXPECT_EQ(layer["records"].at(0)["spec"], small_layer);
  EXPECT_THAT(run("cache list").out, HasSubstr("moejit_stream_up"));
}

TEST_F(CacheCommand, ABundleOfFormat1StillOpens) {
  const json imported = report("cache import '" MOEJIT_OLD_BUNDLE "' --cache new");
  EXPECT_EQ(imported["kernels"], 1);
  EXPECT_EQ(contents_of(root / "new" / record), record_text(tuned_config));
}

TEST_F(CacheCommand, WhatIsRefusedLeavesTheCacheAsItWas) {
  const std::string whole = contents_of(root / "bundle.tar.gz");
  const auto with = [&](const std::string& name, const std::string& bytes) {
    cache::Files files = files_of("built");
    files[name] = bytes;
    return cache::pack_bundle(files);
  };
  const auto replaced = [](std::string text, std::string_view from, std::string_view to) {
    return text.replace(text.find(from), from.size(), to);
  };
  ASSERT_EQ(std::system(fmt::format("gzip -dk '{}'", (root / "bundle.tar.gz").native()).c_str()), 0);
  const std::string tar = contents_of(root / "bundle.tar");
  const std::string key(32, 'a');
  const std::string good = record_text(tuned_config);
  const std::vector<std::tuple<std::string, std::string, std::string>> cases{
      {"bad", "", "not a bundle"},
      {"bad", whole.substr(0, whole.size() / 2), "cut short"},
      {"bad", whole.substr(0, whole.size() - 1), "cut short"},
      {"bad", whole + whole, "moejit-bundle"},
      {"bad", replaced(tar, "moejit-bundle 1", "moejit-bundle 2"), "format is 2, newer than 1"},
      {"bad", replaced(tar, "8.25", "8.26"), "checksum"},
      {"bad", with("entries/" + key, cache::seal_entry("another key", "cubin")), "altered"},
      {"bad", with("../outside", "text"), "\"../outside\""},
      {"bad", with("two\nlines", "text"), R"("two\x0alines")"},
      {"bad", with("records/../../outside.json", good), "belongs at"},
      {"bad", with(record, replaced(good, "\"format\": 1", "\"format\": 2")), "newer"},
      {"bad.json", good.substr(0, good.size() / 2), "bad.json"},
      {"bad.json", good + std::string(20000, ' '), "16384"},
      {"bad.json", replaced(good, "132sm-51200kb-5120bit", "../../../../.."), "hardware"},
  };
  report("build --arch sm_80 --max-tokens 1 --no-extras --cache mine " + small_layer);
  const cache::Files before = files_of("mine");
  for (const auto& [name, bytes, reason] : cases) {
    overwrite(root / name, bytes);
    const Result result = run("cache import --cache mine " + name);
    EXPECT_EQ(result.status, 1) << reason;
    EXPECT_THAT(result.err, HasSubstr(reason));
  }
  overwrite(root / "bad", whole);
  fs::resize_file(root / "bad", cache::max_bundle_bytes + 1);
  EXPECT_THAT(run("cache import --cache mine bad").err, HasSubstr("may hold 2000000000 bytes"));
  variables = "MOEJIT_CACHE_LIMIT=5k";
  EXPECT_THAT(run("cache import --cache mine bundle.tar.gz").err, HasSubstr("raise MOEJIT_CACHE_LIMIT"));
  variables = "";
  // The kernels are staged before the record's folder turns out to be a file.
  overwrite(root / "mine/records", "");
  EXPECT_THAT(run("cache import --cache mine bundle.tar.gz").err, HasSubstr("mine/records"));
  fs::remove(root / "mine/records");
  fs::create_directory(root / "elsewhere");
  fs::create_directory_symlink(root / "elsewhere", root / "mine/records");
  EXPECT_THAT(run("cache import --cache mine bundle.tar.gz").err, HasSubstr("out of the cache"));
  EXPECT_TRUE(fs::is_empty(root / "elsewhere"));
  EXPECT_EQ(files_of("mine"), before);
}

TEST_F(CacheCommand, ImportNeverLosesARecord) {
  const std::string own = record_text("a config of the user's");
  const std::string untried = record_text(tuned_config, 1, 0);
  const auto import_over = [&](const std::string& present, const std::string& arguments) {
    overwrite(root / "built" / record, present);
    return report("cache import --cache built " + arguments);
  };
  const auto now = [&] { return contents_of(root / "built" / record); };

  for (const std::string& present : {own, std::string(R"({"format": 2})")}) {
    EXPECT_EQ(import_over(present, "bundle.tar.gz")["kept"].size(), 1U);
    EXPECT_EQ(now(), present);
  }
  for (const auto& [present, flag] : {std::pair{own, " --replace-records"}, std::pair{untried, ""}}) {
    const json imported = import_over(present, std::string("bundle.tar.gz") + flag);
    EXPECT_EQ(contents_of(imported["set_aside"].at(0).get<std::string>()), present);
    EXPECT_EQ(now(), record_text(tuned_config));
  }
  overwrite(root / "untried.json", untried);
  import_over(own, "untried.json --replace-records");
  EXPECT_EQ(now(), own);
  EXPECT_EQ(
      import_over("\xEF\xBB\xBF" + json::parse(record_text(tuned_config)).dump() + "\r\n", "tuned.json")["unchanged"],
      1);
  EXPECT_EQ(report("cache verify --cache built")["records"], 1);
}

TEST_F(CacheCommand, ARecordThatGotNoTimeNeitherHidesNorConflictsWithAnother) {
  overwrite(root / "untried.json", record_text("an old default", 1, 0));
  report("cache import untried.json --cache hurried");
  variables = "MOEJIT_CACHE_PATH=built";
  report("cache export layers.tar.gz --cache hurried");
  EXPECT_EQ(contents_of(root / "layers.tar.gz"), contents_of(root / "bundle.tar.gz"));
  variables = "";
  for (const char* records : {"hurried --records built", "built --records hurried"}) {
    report(fmt::format("build --max-tokens 1 --no-extras --cache both --records {}", records));
    EXPECT_EQ(files_of("both"), files_of("built"));
    fs::remove_all(root / "both");
  }
  EXPECT_EQ(report("cache import untried.json --cache built")["unchanged"], 1);

  overwrite(root / "rival.json", record_text("another winner"));
  EXPECT_THAT(run("build --records built --records rival.json --cache both").err, HasSubstr("and differs"));
}

TEST_F(CacheCommand, ExportTakesTheRecordThatAPlanWouldAndNamesTheOther) {
  overwrite(root / "retired.json", record_text("an earlier release's winner"));
  report("cache import retired.json --cache old");
  for (const auto& [layers, warning] :
       {std::pair{"old:built", " is exported in place of"}, std::pair{"built:old", " is not exported"}}) {
    variables = fmt::format("MOEJIT_CACHE_PATH={}", layers);
    EXPECT_THAT(run("cache export layers.tar.gz").err, HasSubstr(record + warning));
    EXPECT_EQ(contents_of(root / "layers.tar.gz"), contents_of(root / "bundle.tar.gz"));
  }
}

TEST_F(CacheCommand, RecordsAreFoundBehindLinksAndNotInHiddenFolders) {
  // As Kubernetes mounts a ConfigMap, with a link that leads in a circle besides.
  const fs::path records = root / "built/records";
  const fs::path layer = fs::directory_iterator(records)->path().filename();
  fs::create_directory(records / "..data");
  fs::rename(records / layer, records / "..data" / layer);
  fs::create_directory_symlink("..data" / layer, records / layer);
  fs::create_directory_symlink(".", records / "again");
  overwrite(records / "..data/old.json", record_text("an earlier winner"));
  report("cache export linked.tar.gz --cache built");
  EXPECT_EQ(contents_of(root / "linked.tar.gz"), contents_of(root / "bundle.tar.gz"));
  EXPECT_EQ(report("cache import built/records --cache new")["records"], 1);
}

TEST_F(CacheCommand, ExportReplacesOnlyABundle) {
  for (const char* name : {"notes.txt", "built/new.json"}) {
    overwrite(root / name, "the user's");
    EXPECT_EQ(run(fmt::format("cache export {} --cache built", name)).status, 1);
    EXPECT_EQ(contents_of(root / name), "the user's");
  }
  EXPECT_THAT(run("cache export - --cache built").err, HasSubstr("name a file such as"));
  const std::string whole = contents_of(root / "bundle.tar.gz");
  for (const std::string& present : {whole.substr(0, whole.size() - 20), std::string()}) {
    overwrite(root / "bundle.tar.gz", present);
    report("cache export bundle.tar.gz --cache built");
    EXPECT_EQ(contents_of(root / "bundle.tar.gz"), whole);
  }
  overwrite(root / "bundle.tar.gz", "");
  std::filesystem::create_symlink("bundle.tar.gz", root / "latest.tar.gz");
  report("cache export latest.tar.gz --cache built");
  EXPECT_EQ(contents_of(root / "bundle.tar.gz"), whole);
}

TEST_F(CacheCommand, AFolderGivesItsRecordsAndSaysThatKernelsStay) {
  overwrite((root / "built" / record).replace_filename("._1.json"), "Mac OS X");
  EXPECT_EQ(report("cache verify --cache built")["records"], 1);
  const Result imported = run("cache import built --cache new");
  EXPECT_THAT(imported.out, HasSubstr("0 kernels and 1 records"));
  EXPECT_THAT(imported.err, HasSubstr("the kernels in built are left out"));
  EXPECT_THAT(run("cache import built/entries --cache new").err, HasSubstr("moejit cache export"));
}

TEST_F(CacheCommand, NoCacheIsNotTakenForASoundOneOrForTheDefault) {
  EXPECT_THAT(run("cache verify").err, HasSubstr("no kernels and no records to verify"));
  variables = "MOEJIT_CACHE_DIR=built";
  EXPECT_EQ(run("cache prune --limit 0 --cache ''").status, 2);
  EXPECT_EQ(report("cache verify")["kernels"], kernels);
}

TEST_F(CacheCommand, VerifyNamesDamageAndPruneRemovesOnlyKernels) {
  const fs::path cut = files_under(root / "built/entries").at(0);
  const fs::path zeroed = files_under(root / "built/entries").at(1);
  fs::resize_file(cut, 100);
  overwrite(zeroed, std::string(fs::file_size(zeroed), '\0'));
  const Result verified = run("cache verify --cache built");
  EXPECT_EQ(verified.status, 1);
  EXPECT_THAT(verified.out, HasSubstr(cut.filename().native() + ": it is cut short"));
  EXPECT_THAT(run("cache export bundle.tar.gz --cache built").err, HasSubstr("Nothing is exported"));
  EXPECT_EQ(report("cache prune --cache built")["damaged"], 2);
  EXPECT_EQ(report("cache verify --cache built")["kernels"], kernels - 2);
  EXPECT_EQ(report("cache prune --cache built --limit 0")["removed"], kernels - 2);
  EXPECT_THAT(files_under(root / "built"), testing::ElementsAre(root / "built" / record));
  EXPECT_THAT(run("cache prune --cache built --limit big").err, HasSubstr("--limit is 'big'"));
  EXPECT_THAT(run("cache verify --cache mistyped").err, HasSubstr("mistyped is not a folder"));
}

}  // namespace
}  // namespace moejit
