"""Every kernel and model as a float64 NumPy loop. Nothing here imports jssm."""

import gguf
import jax
import numpy as np


def error(ours, exact):
    ours, exact = np.asarray(ours, np.float64), np.asarray(exact, np.float64)
    assert ours.shape == exact.shape
    return np.linalg.norm(ours - exact) / max(np.linalg.norm(exact), 1e-300)


def assert_close(ours, exact, tolerance=1e-5):
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
        assert error(one, other) <= tolerance


def assert_same(ours, exact):
    assert_close(ours, exact, 0)


def silu(x):
    return x / (1 + np.exp(-x))


def rms(x, eps):
    return x / np.sqrt(np.mean(np.float64(x) ** 2, axis=-1, keepdims=True) + eps)


def conv(taps, state, xs):
    state, ys = np.float64(state), np.zeros(xs.shape)
    for t, x in enumerate(xs):
        window = np.vstack([state, x])
        state, ys[t] = window[1:], (window.T * taps).sum(axis=1)
    return state, ys


def scan(a, state, inputs):
    a, state = np.float64(a).reshape(len(a), 1, -1), np.float64(state)
    ys = np.zeros(inputs[0].shape)
    for t, (x, dt, b, c) in enumerate(zip(*map(np.float64, inputs), strict=True)):
        group = np.arange(len(x)) // (len(x) // len(b))
        delta = np.where(dt > 20, dt, np.logaddexp(0, dt))[:, None, None]
        state = np.exp(delta * a) * state + delta * x[:, :, None] * b[group, None]
        ys[t] = (state * c[group, None]).sum(axis=2)
    return state, ys


def attention(q, k, v, scale, window=None):
    ys = np.zeros(q.shape)
    for t, h in np.ndindex(q.shape[:2]):
        seen = slice(0 if window is None else max(t - window, 0), t + 1), h // (q.shape[1] // k.shape[1])
        scores = np.float64(k[seen]) @ q[t, h] * scale
        shares = np.exp(scores - scores.max())
        ys[t, h] = shares @ v[seen] / shares.sum()
    return ys


def rotate(x, base):
    half = x.shape[2] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(
        1j * np.arange(len(x))[:, None, None] * base ** (-np.arange(half) / half)
    )
    return np.concatenate([turned.real, turned.imag], axis=2)


class Model:
    def __init__(self, path, window=None):
        reader = gguf.GGUFReader(path)
        self.kind, self.window = reader.fields["general.architecture"].contents(), window
        self.keys = {name.split(".", 1)[1]: field.contents() for name, field in reader.fields.items()}
        self.weights = {
            t.name.removesuffix(".weight"): np.float64(gguf.dequantize(t.data, t.tensor_type))
            for t in reader.tensors
        }
        self.eps, self.inner = self.keys["attention.layer_norm_rms_epsilon"], self.keys["ssm.inner_size"]
        self.size, self.rank = self.keys["ssm.state_size"], self.keys["ssm.time_step_rank"]

    def logits(self, tokens):
        h = self.weights["token_embd"][tokens]
        for i in range(self.keys["block_count"]):
            w = {name.split(".", 2)[2]: v for name, v in self.weights.items() if name.startswith(f"blk.{i}.")}
            y = getattr(self, "attend" if "attn_qkv" in w else self.kind)(w, self.norm(h, w["attn_norm"]))
            if self.kind == "plamo2":
                h = h + self.norm(y, w["post_attention_norm"])
                gate, up = np.split(self.norm(h, w["ffn_norm"]) @ w["ffn_up"].T, 2, axis=1)
                y = self.norm((silu(gate) * up) @ w["ffn_down"].T, w["post_ffw_norm"])
            h = h + y
        head = self.weights.get("output", self.weights["token_embd"])
        return self.norm(h, self.weights["output_norm"]) @ head.T

    def norm(self, x, weight):
        return rms(x, self.eps) * weight

    def convolved(self, w, x):
        taps = w["ssm_conv1d"]
        return silu(conv(taps, np.zeros((taps.shape[1] - 1, len(taps))), x)[1] + w.get("ssm_conv1d.bias", 0))

    def scanned(self, w, x, dt, b, c, z):
        x, (b, c) = x.reshape(*dt.shape, -1), (each.reshape(len(x), -1, self.size) for each in (b, c))
        _, y = scan(w["ssm_a"], np.zeros((*x.shape[1:], self.size)), (x, dt + w["ssm_dt.bias"], b, c))
        return (y + w["ssm_d"].reshape(-1, 1) * x).reshape(z.shape) * silu(z)

    def mamba(self, w, u):
        x, z = np.split(u @ w["ssm_in"].T, 2, axis=1)
        x = self.convolved(w, x)
        r, b, c = np.split(x @ w["ssm_x"].T, [self.rank, self.rank + self.size], axis=1)
        if "ssm_dt_norm" in w or self.keys.get("ssm.dt_b_c_rms"):
            r, b, c = (self.norm(v, w.get(f"ssm_{n}_norm", 1)) for v, n in [(r, "dt"), (b, "b"), (c, "c")])
        return self.scanned(w, x, r @ w["ssm_dt"].T, b, c, z) @ w["ssm_out"].T

    def mamba2(self, w, u):
        z, xbc, dt = np.split(u @ w["ssm_in"].T, [self.inner, -self.rank], axis=1)
        x, bc = np.split(self.convolved(w, xbc), [self.inner], axis=1)
        y = self.scanned(w, x, dt, *np.split(bc, 2, axis=1), z)
        if "ssm_norm" in w:
            y = self.norm(y.reshape(len(u), self.keys["ssm.group_count"], -1), w["ssm_norm"]).reshape(y.shape)
        return y @ w["ssm_out"].T

    def plamo2(self, w, u):
        z, x = (
            part.reshape(len(u), -1)
            for part in np.split((u @ w["ssm_in"].T).reshape(len(u), self.rank, -1), 2, 2)
        )
        x = self.convolved(w, x)
        b, c, r = np.split(x @ w["ssm_x"].T, [self.size, 2 * self.size], axis=1)
        r, b, c = self.norm(r, w["ssm_dt_norm"]), self.norm(b, w["ssm_b_norm"]), self.norm(c, w["ssm_c_norm"])
        return self.scanned(w, x, r @ w["ssm_dt"].T, b, c, z) @ w["ssm_out"].T

    def attend(self, w, u):
        width = self.keys["attention.key_length"]
        heads, key_heads = w["attn_q_norm"].size // width, w["attn_k_norm"].size // width
        q, k, v = np.split(
            (u @ w["attn_qkv"].T).reshape(len(u), -1, width), [heads, heads + key_heads], axis=1
        )
        base = self.keys.get("rope.freq_base", 10000)
        q, k = rotate(self.norm(q, w["attn_q_norm"]), base), rotate(self.norm(k, w["attn_k_norm"]), base)
        return attention(q, k, v, width**-0.5, self.window).reshape(len(u), -1) @ w["attn_output"].T
