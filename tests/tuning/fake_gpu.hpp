// Trials with a made-up time for each config, and a clock that only they move.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>
#include <set>

#include "codegen/choice.hpp"
#include "tuning/search.hpp"

namespace moejit::tuning {

/// A check or a reading takes 10 calls' time, and a compile `compile_seconds` from the first asking.
struct FakeGpu final : Trials {
  using Key = std::pair<int, std::string>;

  std::function<double(const Trial&)> us = [](const Trial&) { return 100; };
  std::function<double(const Trial&)> skewed_us = [](const Trial&) { return 0; };
  std::function<bool(const Trial&)> is_right = [](const Trial&) { return true; };
  std::function<double(const Trial&)> compile_seconds = [](const Trial&) { return 0.1; };
  double noise = 0;

  std::mt19937 random{1};
  double now = 0;
  std::map<Key, double> ready_at;
  std::multiset<Key> checked;
  std::map<int, double> spent;
  std::vector<Outcome> outcomes;

  static Key key(const Trial& trial) { return {trial.tokens, to_string(trial.config)}; }

  bool is_ready(const Trial& trial) override {
    return ready_at.try_emplace(key(trial), now + compile_seconds(trial)).first->second <= now;
  }
  void stop_compiling() override {}
  std::string check(const Trial& trial, const codegen::Config& trusted) override {
    EXPECT_TRUE(trusted == trial.config || is_right({trial.tokens, trusted})) << "a wrong config was trusted";
    use(trial);
    checked.insert(key(trial));
    return is_right(trial) ? "" : "row 3 is wrong";
  }
  Reading time(const Trial& trial, int /*round*/, double cutoff_us) override {
    EXPECT_TRUE(is_right(trial)) << "a wrong config was timed";
    use(trial);
    const double factor = 1 + noise * std::uniform_real_distribution(-1.0, 1.0)(random);
    return {us(trial) * factor, us(trial) * factor > cutoff_us ? 0 : skewed_us(trial) * factor};
  }
  void wait() override { now += 0.02; }
  [[nodiscard]] double seconds() const override { return now; }

  void use(const Trial& trial) {
    EXPECT_LE(ready_at.at(key(trial)), now) << "it was used before it was compiled";
    now += us(trial) * 1e-5;
    spent[trial.tokens] += us(trial) * 1e-5;
  }

  std::vector<Verdict> search(std::vector<Standing> ranges, double deadline = 1e6) {
    return tuning::search(ranges, *this, deadline, [this](const Outcome& outcome) { outcomes.push_back(outcome); });
  }
};

}  // namespace moejit::tuning
