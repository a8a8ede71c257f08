"""JAX's side of speed.py: TD3+BC and SAC with all of a stretch's updates in one jitted scan, and SBX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sbx import SAC
from timing import seconds_each, serve

GAMMA, TAU = 0.99, 0.005
ADAM = optax.adam(3e-4)


def make_network(key, sizes, layer_norm=False):
    layers = []
    for part, (inputs, outputs) in zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes), strict=True):
        weight = jax.random.uniform(part, (inputs, outputs), minval=-1, maxval=1) / inputs**0.5
        layers.append({"weight": weight, "bias": jnp.zeros(outputs)})
    for layer in layers[:-1] if layer_norm else []:
        layer |= {"gain": jnp.ones_like(layer["bias"]), "shift": layer["bias"]}
    return layers


def forward(layers, values):
    for layer in layers[:-1]:
        values = values @ layer["weight"] + layer["bias"]
        if "gain" in layer:
            values = jax.nn.standardize(values) * layer["gain"] + layer["shift"]
        values = jax.nn.relu(values)
    return values @ layers[-1]["weight"] + layers[-1]["bias"]


def separate_values(critics, obs, action):
    return jnp.stack([forward(critic, jnp.hstack([obs, action]))[:, 0] for critic in critics])


def batched_values(critics, obs, action):
    return jax.vmap(forward, (0, None))(critics, jnp.hstack([obs, action]))[..., 0]


def descend(state, name, loss):
    """Return the state after one step of Adam on its entry `name`, and what `loss` gives beside its value."""
    gradient, extra = jax.grad(loss, has_aux=True)(state[name])
    change, moments = ADAM.update(gradient, state[f"{name} moments"])
    return state | {name: optax.apply_updates(state[name], change), f"{name} moments": moments}, extra


def follow(state, name):
    return state | {f"{name} target": optax.incremental_update(state[name], state[f"{name} target"], TAU)}


def td3bc(key, obs_size, action_size, hidden):
    """Return the networks, a step of two updates, and that count."""
    first, second, third = jax.random.split(key, 3)
    critics = [make_network(part, [obs_size + action_size, *hidden, 1]) for part in (first, second)]

    def train_critics(state, key, batch):
        noise = jnp.clip(0.2 * jax.random.normal(key, batch["action"].shape), -0.5, 0.5)
        action = jnp.clip(jnp.tanh(forward(state["actor target"], batch["next_obs"])) + noise, -1, 1)
        value = separate_values(state["critics target"], batch["next_obs"], action).min(axis=0)
        target = batch["reward"] + GAMMA * ~batch["terminated"] * value

        def loss(critics):
            return ((separate_values(critics, batch["obs"], batch["action"]) - target) ** 2).mean(axis=1).sum(), None

        return descend(state, "critics", loss)[0]

    def step(state, key, draw):
        keys = jax.random.split(key, 4)
        state = train_critics(state, keys[0], draw(keys[1]))
        batch = draw(keys[2])
        state = train_critics(state, keys[3], batch)

        def loss(actor):
            action = jnp.tanh(forward(actor, batch["obs"]))
            value = separate_values(state["critics"][:1], batch["obs"], action)
            size = jax.lax.stop_gradient(jnp.abs(value).mean())
            return 0.4 * ((action - batch["action"]) ** 2).mean() - value.mean() / size, None

        return follow(follow(descend(state, "actor", loss)[0], "actor"), "critics")

    return {"actor": make_network(third, [obs_size, *hidden, action_size]), "critics": critics}, step, 2


def sac(key, obs_size, action_size, hidden, members=10):
    """Do the same for SAC with LayerNorm in its critics, of which two at random give the target."""
    first, *others = jax.random.split(key, 1 + members)
    critics = jax.vmap(lambda part: make_network(part, [obs_size + action_size, *hidden, 1], True))(jnp.stack(others))

    def sample(actor, key, obs):
        mean, log_std = jnp.split(forward(actor, obs), 2, axis=1)
        log_std = jnp.clip(log_std, -5, 2)
        noise = jax.random.normal(key, mean.shape)
        raw = mean + jnp.exp(log_std) * noise
        log_slope = 2 * (jnp.log(2) - raw - jax.nn.softplus(-2 * raw))
        return jnp.tanh(raw), (jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope).sum(axis=1)

    def step(state, key, draw):
        keys = jax.random.split(key, 4)
        batch = draw(keys[0])
        temperature = jnp.exp(state["log temperature"])
        action, log_prob = sample(state["actor"], keys[1], batch["next_obs"])
        drawn = jax.random.choice(keys[2], members, (2,), replace=False)
        two = jax.tree.map(lambda weight: weight[drawn], state["critics target"])
        value = batched_values(two, batch["next_obs"], action).min(axis=0) - temperature * log_prob
        target = batch["reward"] + GAMMA * ~batch["terminated"] * value

        def critic_loss(critics):
            return ((batched_values(critics, batch["obs"], batch["action"]) - target) ** 2).mean(), None

        state = follow(descend(state, "critics", critic_loss)[0], "critics")

        def actor_loss(actor):
            action, log_prob = sample(actor, keys[3], batch["obs"])
            value = batched_values(state["critics"], batch["obs"], action)
            return temperature * log_prob.mean() - value.mean(), -log_prob.mean()

        state, entropy = descend(state, "actor", actor_loss)
        return descend(state, "log temperature", lambda log: (log * (entropy + action_size / 2), None))[0]

    actor = make_network(first, [obs_size, *hidden, 2 * action_size])
    return {"actor": actor, "critics": critics, "log temperature": jnp.float32(-1.6)}, step, 1


def update(algo, data, count, hidden, batch_size):
    rows = {name: jnp.asarray(column) for name, column in np.load(f"{data}.npz").items()}
    key = jax.random.key(0)
    state, step, updates = {"td3bc": td3bc, "sac": sac}[algo](
        key, rows["obs"].shape[1], rows["action"].shape[1], hidden
    )
    for name, weights in list(state.items()):
        state |= {f"{name} target": weights, f"{name} moments": ADAM.init(weights)}

    @jax.jit
    def stretch(state, rows, keys):
        def draw(key):
            index = jax.random.randint(key, (batch_size,), 0, len(rows["reward"]))
            return {name: column[index] for name, column in rows.items()}

        return jax.lax.scan(lambda state, key: (step(state, key, draw), None), state, keys)[0]

    def work(count):
        jax.block_until_ready(stretch(state, rows, jax.random.split(key, max(count // updates, 1))))

    work(count)  # compiles it for this length
    return seconds_each(work, count)


def online_sac(count, hidden, batch_size, warmup):
    options = {"batch_size": batch_size, "learning_starts": warmup, "policy_kwargs": {"net_arch": hidden}}
    model = SAC("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(warmup + 2)
    return seconds_each(lambda steps: model.learn(steps, reset_num_timesteps=False), count)


serve(globals())
