"""Small modules that put the features of images among their tokens, and batches for them."""

import torch
from torch import nn
from torch.nn import functional
from transformers.utils import torch_compilable_check

WIDTH, PATCH, IMAGE_TOKEN = 8, 3, 9


class WithTower(nn.Module):
    """Images of 4 patches each. It returns the tower's features too, as transformers' models do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.patches = nn.Embedding(10, WIDTH), nn.Linear(PATCH, WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, input_ids, pixels=None, sizes=None):
        x, features = self.embed(input_ids), None
        if pixels is not None:
            features = self.tower(pixels, sizes)
            x = self.merged(x, input_ids == IMAGE_TOKEN, features)
        x = self.down(self.up(x.cumsum(1)).tanh())
        return {"loss": x.square().mean(), "x": x, "features": features}

    def attend(self, x, mask=None):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)

    def tower(self, pixels, sizes):
        x = self.patches(pixels.view(-1, 4, PATCH))
        return self.project(x + self.attend(x))

    def merged(self, x, mask, features):
        return x.masked_scatter(mask.unsqueeze(-1).expand_as(x), features)


class Windows(WithTower):
    """Each image's patches are reversed, attend in a loop, and are put back. The rows are looped over."""

    def tower(self, pixels, sizes):
        x = self.patches(pixels)
        order = torch.cat([part.flip(0) for part in torch.arange(len(x)).split(sizes.tolist())])
        windows = [self.attend(part) for part in x[order][None].split(sizes.tolist(), 1)]
        return self.project(torch.cat(windows, 1)[0])[order.argsort()]

    def merged(self, x, mask, features):
        positions = torch.zeros(mask.shape)
        for row, flags in enumerate(mask):
            positions[row] = flags.cumsum(0)
        x = x + positions.unsqueeze(-1)
        x[mask] = x[mask] + features
        return x


class Masked(WithTower):
    """All patches are one sequence, in which a mask keeps the images apart."""

    def tower(self, pixels, sizes):
        x, image = self.patches(pixels), torch.arange(len(sizes)).repeat_interleave(sizes)
        return self.project(self.attend(x[None], image[:, None] == image)[0])

    def merged(self, x, mask, features):
        return x.index_put([mask], features)


class Indexed(Masked):
    """The features are written at the indices of the image tokens."""

    def merged(self, x, mask, features):
        return x.index_put(torch.nonzero(mask, as_tuple=True), features)


class Flattened(Masked):
    """Flat features are added to the elements that they then replace. One vector follows the images."""

    def merged(self, x, mask, features):
        x[mask.roll(1, 1) & ~mask] = self.project.bias
        mask = mask.unsqueeze(-1).expand_as(x)
        return x.masked_scatter(mask, x[mask] + features.flatten())


class Mixing(WithTower):
    """Every image's features depend on all images."""

    def tower(self, pixels, sizes):
        return self.patches(pixels).softmax(0)


class Checking(WithTower):
    """Counts its tokens and names the features' number in a check, as transformers' models do."""

    def tower(self, pixels, sizes):
        return self.patches(pixels)

    def merged(self, x, mask, features):
        tokens = mask.sum().item()
        torch_compilable_check(
            tokens == features.shape[0],
            f"{tokens} tokens for {features.shape[0]} features",
        )
        return super().merged(x, mask, features)


class BySizes(WithTower):
    """Reads its images' sizes, so each list of them needs a trace."""

    def tower(self, pixels, sizes):
        return self.patches(pixels * max(sizes.tolist()))


def with_images(*rows):
    """Return a batch in which each row has images of these numbers of patches."""
    sizes = [size for row in rows for size in row]
    rng = torch.Generator().manual_seed(sum(sizes))
    input_ids = torch.randint(IMAGE_TOKEN, (len(rows), 11), generator=rng)
    for ids, row in zip(input_ids, rows):
        ids[1 : 1 + sum(row)] = IMAGE_TOKEN
    if not sizes:
        return {"input_ids": input_ids}
    pixels = torch.randn(sum(sizes), PATCH, generator=rng)
    return {"pixels": pixels, "sizes": torch.tensor(sizes), "input_ids": input_ids}


def assert_same_step(sharded, model, inputs, ordinary=False):
    """Compare a training step. A weight has a gradient only if the original's has one."""
    for each in (sharded, model):
        each.zero_grad()
    want = model(**inputs)
    if ordinary:
        got = sharded(**inputs)
        torch.testing.assert_close(got, want)
        (got["loss"] + got["features"].sin().sum() + want["loss"] + want["features"].sin().sum()).backward()
    else:
        want["loss"].backward()
        torch.testing.assert_close(sharded.train_step(**inputs), want["loss"].detach())
    found, weights = sharded.full_gradients(), dict(model.named_parameters())
    for name, weight in weights.items():
        wanted = torch.zeros_like(weight) if weight.grad is None else weight.grad
        torch.testing.assert_close(found[name], wanted, atol=1e-4, rtol=1e-4)
    unused = {name for name, weight in weights.items() if weight.grad is None}
    assert all(part.grad is None for name, part in sharded.named_slices() if name in unused)
