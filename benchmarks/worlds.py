"""Made-up businesses with known answers. Each writes a log as a company would keep it, and can value any policy.

A policy is a function from a DataFrame of features to an action for each row. Run as a script, this writes
datasets/orders.csv.
"""

import math
from pathlib import Path

import numpy as np
import pandas as pd

GAMMA = 0.9
SIMULATED_STEPS = math.ceil(math.log(1e-3) / math.log(GAMMA))


class World:
    """Simulates many episodes at once. A subclass defines `begin`, `features`, `step`, `logger` and `rule`.

    In a `placebo` world the logging policy acts whatever is decided, so no policy is better than another.
    """

    episodes = 0
    most_steps = 1
    has_propensities = False

    def __init__(self, placebo=False):
        self.placebo = placebo

    def play(self, policy, episodes, steps, rng):
        """Yield each step's rows, for the episodes that are still going. With no `policy`, the logger acts."""
        state = self.begin(episodes, rng)
        is_going = np.ones(episodes, bool)
        for step in range(steps):
            rows = self.features(state, rng)
            action, propensity = self.logger(rows, rng) if policy is None else (np.asarray(policy(rows)), None)
            applied = self.logger(rows, rng)[0] if self.placebo else action
            reward, ended = self.step(state, applied, rng)
            rows = rows.assign(episode=np.arange(episodes), step=step, action=action, reward=reward, terminated=ended)
            yield (rows.assign(propensity=propensity) if self.has_propensities else rows)[is_going]
            is_going &= ~ended
            if not is_going.any():
                return

    def log(self, seed):
        """Return a log that was cut at a date. Episodes began at different times before it."""
        rng = np.random.default_rng(seed)
        rows = pd.concat(self.play(None, self.episodes, self.most_steps, rng))
        lengths = rng.integers(math.ceil(self.most_steps / 3), self.most_steps + 1, self.episodes)
        return rows[rows["step"] < lengths[rows["episode"]]].reset_index(drop=True)

    def options(self):
        """Return what `convert` must be told of the log."""
        return {"episode": "episode", "order": "step"}

    def value(self, policy, episodes=4000):
        """Return a policy's discounted return, or with None the logger's. All policies meet the same starts."""
        steps = self.play(policy, episodes, SIMULATED_STEPS, np.random.default_rng(99))
        return float(sum(GAMMA**step * rows["reward"].sum() for step, rows in enumerate(steps)) / episodes)


def explored(choices, favourite, epsilon, rng):
    """Take each row's `favourite` of the `choices`, or with a chance of `epsilon` any. Return the propensities too."""
    taken = np.where(rng.random(len(favourite)) < epsilon, rng.integers(len(choices), size=len(favourite)), favourite)
    return choices[taken], epsilon / len(choices) + (1 - epsilon) * (taken == favourite)


def with_gaps(values, share, rng):
    return np.where(rng.random(len(values)) < share, np.nan, values)


class Inventory(World):
    """Weekly orders for shops. An order is paid now, and arrives a week later. The log has no propensities."""

    episodes = 1500
    most_steps = 36
    ORDERS = np.array(["none", "box", "crate", "pallet"])
    UNITS = np.array([0, 5, 10, 20])

    def begin(self, count, rng):
        sizes = rng.choice([3.0, 7.0, 13.0], count)
        return {"size": sizes, "mood": rng.normal(size=count), "stock": rng.integers(12, size=count), "due": 0 * sizes}

    def features(self, state, rng):
        forecast = (state["size"] * np.exp(0.25 * state["mood"])).round(1)
        columns = {"usual_sales": state["size"], "stock": state["stock"], "on_order": state["due"]}
        return pd.DataFrame(columns | {"forecast": with_gaps(forecast, 0.1, rng)})

    def step(self, state, action, rng):
        ordered = (action[:, None] == self.ORDERS) @ self.UNITS
        stock = state["stock"] + state["due"]
        sold = np.minimum(stock, rng.poisson(state["size"] * np.exp(0.25 * state["mood"])))
        state["stock"] = stock - sold
        state["due"] = ordered
        state["mood"] = 0.8 * state["mood"] + 0.6 * rng.normal(size=len(sold))
        profit = 5 * sold - 2 * ordered - 3 * (ordered > 0) - 0.3 * state["stock"]
        return profit, np.zeros(len(sold), bool)

    def logger(self, rows, rng):
        return explored(self.ORDERS, np.where(rows["stock"] < 4, 2, 0), 0.4, rng)

    def rule(self, rows):
        sales = rows["forecast"].fillna(rows["usual_sales"])
        wanted = 1.25 * sales - (rows["stock"] + rows["on_order"] - sales).clip(lower=0)
        return self.ORDERS[np.abs(wanted.to_numpy()[:, None] - self.UNITS).argmin(axis=1)]


class Feeding(World):
    """Daily feed for fish tanks, in kilograms. What is left over fouls the water for days, and may kill the stock."""

    episodes = 2200
    most_steps = 30

    def begin(self, count, rng):
        return {"fish": rng.uniform(1, 4, count), "warmth": rng.normal(size=count), "waste": rng.uniform(0, 1, count)}

    def features(self, state, rng):
        columns = {"biomass": 100 * state["fish"], "water_c": 14 + 3 * state["warmth"]}
        return pd.DataFrame(columns | {"ammonia": with_gaps(state["waste"], 0.2, rng)}).round(2)

    def step(self, state, action, rng):
        count = len(action)
        feed = action.astype(float).clip(0, 6)
        eaten = np.minimum(feed, state["fish"] * np.exp(0.2 * state["warmth"] + rng.normal(0, 0.1, count)))
        growth = 3 * eaten / (1 + 0.3 * state["waste"]) - feed + rng.normal(0, 0.3, count)
        has_died = rng.random(count) < 0.005 + 0.01 * state["waste"]
        state["waste"] = 0.7 * state["waste"] + feed - eaten
        state["warmth"] = 0.9 * state["warmth"] + 0.44 * rng.normal(size=count)
        return growth.round(3), has_died

    def logger(self, rows, rng):
        return rng.normal(1.2 + 0.004 * rows["biomass"], 0.7).clip(0, 6).round(2), None

    def rule(self, rows):
        return (0.0095 * rows["biomass"] * np.exp(0.2 * (rows["water_c"] - 14) / 3)).to_numpy()


class Banner(World):
    """Which of five banners to show a visitor, once. Few buy, so the reward is sparse."""

    episodes = 40_000
    has_propensities = True
    BANNERS = np.array(["plain", "sale", "shipping", "luxury", "gift"])

    def begin(self, count, rng):
        return {
            "device": rng.choice(["phone", "desktop", "tablet"], count),
            "visits": rng.poisson(2, count),
            "basket": rng.lognormal(3, 0.6, count).round(2),
            "hour": rng.integers(24, size=count),
        }

    def features(self, state, rng):
        return pd.DataFrame(state)

    def chances(self, rows):
        """Return the chance of a purchase under each banner."""
        is_new, is_phone, is_rich = rows["visits"] == 0, rows["device"] == "phone", rows["basket"] > 30
        lifts = [0 * is_new, 0.9 * is_new - 0.1, 0.6 * is_phone - 0.1, 1.1 * is_rich - 0.5, 0 * is_new - 0.2]
        return 0.1 * np.exp(np.stack(lifts, axis=1))

    def step(self, state, action, rng):
        chance = (self.chances(state) * (action[:, None] == self.BANNERS)).sum(axis=1)
        return 10.0 * (rng.random(len(action)) < chance), np.ones(len(action), bool)

    def logger(self, rows, rng):
        return explored(self.BANNERS, np.zeros(len(rows), int), 0.6, rng)

    def rule(self, rows):
        return self.BANNERS[self.chances(rows).argmax(axis=1)]

    def value(self, policy, episodes=200_000):
        return super().value(policy, episodes)


if __name__ == "__main__":
    names = {"episode": "shop", "step": "week", "action": "order_size", "reward": "profit"}
    orders = Inventory().log(seed=0).query("episode < 500").rename(columns=names).sort_values(["shop", "week"])
    orders = orders[["shop", "week", "usual_sales", "forecast", "stock", "on_order", "order_size", "profit"]]
    orders.to_csv(Path(__file__).parents[1] / "datasets" / "orders.csv", index=False, float_format="%g")
