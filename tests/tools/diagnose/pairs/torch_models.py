"""ONNX files from PyTorch's exporters: hub models cut short, and small networks trained here."""

import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support import corpus

from . import digit_lstm, samples
from .sources import SMOLLM, VOCABULARY

torch.set_num_threads(1)
ROWS, ROW = torch.zeros(1, 28, 28), torch.zeros(1, 28)


class Call(nn.Module):
    """Makes a module of a function of some layers and the inputs."""

    def __init__(self, layers, function):
        super().__init__()
        self.layers, self.function = layers, function

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)


def export(model, path, inputs, outputs, dynamo=False):
    options = {"external_data": False, "verbose": False} if dynamo else {"opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            model.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamo=dynamo,
            **options,
        )


def train(model, loss, steps=120):
    """`loss` takes a batch of digits and their labels."""
    images, labels = map(torch.from_numpy, samples.labelled_digits())
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(images), (steps, 32)):
        optimiser.zero_grad()
        loss(images[batch], labels[batch]).backward()
        optimiser.step()
    return model


def train_classifier(model):
    return train(model, lambda images, labels: functional.cross_entropy(model(images), labels))


def lstm_layers():
    weights = digit_lstm.weights(corpus.model("mnist_lstm_float"))
    layers = nn.ModuleDict({"rnn": nn.LSTM(28, 20, batch_first=True), "dense": nn.Linear(560, 10)})
    state = {
        "rnn.weight_ih_l0": weights["input"],
        "rnn.weight_hh_l0": weights["recurrent"],
        "rnn.bias_ih_l0": weights["bias"],
        "rnn.bias_hh_l0": weights["bias"] * 0,
        "dense.weight": weights["dense"],
        "dense.bias": weights["dense_bias"],
    }
    layers.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
    return layers


def lstm(path):
    def forward(layers, rows):
        return layers.dense(layers.rnn(rows)[0].flatten(1)).softmax(1)

    export(Call(lstm_layers(), forward), path, {"rows": ROWS}, ["scores"])


def projections(rnn, row, h):
    return (
        functional.linear(row, rnn.weight_ih_l0, rnn.bias_ih_l0),
        functional.linear(h, rnn.weight_hh_l0, rnn.bias_hh_l0),
    )


def lstm_cells(path):
    def forward(layers, rows):
        h = c = torch.zeros(1, 20)
        history = []
        for row in rows.unbind(1):
            i, f, g, o = torch.add(*projections(layers.rnn, row, h)).split(20, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            history.append(h)
        return layers.dense(torch.cat(history, 1)).softmax(1)

    export(Call(lstm_layers(), forward), path, {"rows": ROWS}, ["scores"])


def stream_lstm(path):
    def forward(layers, row, h, c):
        y, (h, c) = layers.rnn(row[:, None], (h, c))
        return functional.linear(y[:, 0], layers.dense.weight[:, -20:], layers.dense.bias), h, c

    inputs = {"row": ROW, "h": torch.zeros(1, 1, 20), "c": torch.zeros(1, 1, 20)}
    export(Call(lstm_layers(), forward), path, inputs, ["logits", "h_out", "c_out"])


def trained_gru():
    torch.manual_seed(0)
    layers = nn.ModuleDict({"rnn": nn.GRU(28, 32, batch_first=True), "dense": nn.Linear(32, 10)})
    return train_classifier(Call(layers, lambda m, rows: m.dense(m.rnn(rows)[0][:, -1])))


def gru(path):
    export(trained_gru(), path, {"rows": ROWS}, ["logits"])


def gru_cells(path):
    def forward(layers, rows):
        h = torch.zeros(1, 32)
        for row in rows.unbind(1):
            (xr, xz, xn), (hr, hz, hn) = (p.split(32, 1) for p in projections(layers.rnn, row, h))
            update = (xz + hz).sigmoid()
            h = (1 - update) * (xn + (xr + hr).sigmoid() * hn).tanh() + update * h
        return layers.dense(h)

    export(Call(trained_gru().layers, forward), path, {"rows": ROWS}, ["logits"])


def bilstm(path):
    torch.manual_seed(0)
    rnn = nn.LSTM(28, 24, num_layers=2, batch_first=True, bidirectional=True)
    layers = nn.ModuleDict({"rnn": rnn, "norm": nn.LayerNorm(48), "dense": nn.Linear(48, 10)})
    model = Call(layers, lambda m, rows: m.dense(m.norm(m.rnn(rows)[0]).mean(1)))
    export(train_classifier(model), path, {"rows": ROWS}, ["logits"])


def stream_gru(path):
    """A causal convolution, which keeps two rows, before a GRU."""
    torch.manual_seed(0)
    layers = nn.ModuleDict(
        {"conv": nn.Conv1d(28, 24, 3), "rnn": nn.GRU(24, 32), "dense": nn.Linear(32, 10)}
    )

    def read(layers, window, h=None):
        y, h = layers.rnn(layers.conv(window).relu().permute(2, 0, 1), h)
        return layers.dense(y[-1]), h

    def forward(layers, row, cache, h):
        window = torch.cat([cache, row[..., None]], 2)
        logits, h = read(layers, window, h)
        return logits, window[..., 1:], h

    train_classifier(Call(layers, lambda layers, rows: read(layers, rows.transpose(1, 2))[0]))
    inputs = {"row": ROW, "cache": torch.zeros(1, 28, 2), "h": torch.zeros(1, 1, 32)}
    export(Call(layers, forward), path, inputs, ["logits", "cache_out", "h_out"])


def twins(path):
    """Two inputs of one shape, and two outputs of one shape."""
    torch.manual_seed(0)

    def tower():
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.1)),
            *(nn.Conv2d(8, 8, 3, 1, 2, dilation=2), nn.Hardswish(), nn.AvgPool2d(3, 2, 1)),
            *(nn.Conv2d(8, 16, 3), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten()),
        )

    joint = nn.Sequential(
        *(nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 48), nn.BatchNorm1d(48), nn.Tanh())
    )
    layers = nn.ModuleList([tower(), tower(), joint, nn.Linear(48, 10), nn.Linear(48, 10)])

    def forward(layers, left, right):
        features = layers[2](torch.cat([layers[0](left), layers[1](right)], 1))
        return layers[3](features), layers[4](features)

    def loss(images, labels):
        logits = forward(layers, images[:, None], images.flip(0)[:, None])
        return functional.cross_entropy(torch.cat(logits), torch.cat([labels, labels.flip(0)]))

    inputs = {side: torch.zeros(1, 1, 28, 28) for side in ("left", "right")}
    export(Call(train(layers, loss), forward), path, inputs, ["left_digit", "right_digit"])


def denoiser(path):
    """A U-Net with the usual ways of going up: resizing, a transposed convolution, a shuffle."""
    torch.manual_seed(0)
    layers = nn.ModuleList(
        [
            nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, padding_mode="reflect"), nn.PReLU(8)),
            nn.Sequential(
                *(nn.Conv2d(8, 16, 3, 2, 1), nn.InstanceNorm2d(16, affine=True), nn.SiLU()),
                *(nn.Conv2d(16, 16, 3, 2, 1, groups=4), nn.ELU()),
                *(nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.ReLU()),
                *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(16, 8, 1)),
            ),
            nn.Sequential(nn.Conv2d(16, 12, 3, 1, 1), nn.PixelShuffle(2), nn.Sigmoid()),
        ]
    )

    def forward(layers, noisy):
        skip = layers[0](noisy)
        return layers[2](torch.cat([skip, layers[1](skip)], 1))

    clean = torch.from_numpy(samples.channels_first(samples.photographs(32, 48) / 255)[:8, 0])

    def loss(*_):
        return functional.mse_loss(forward(layers, clean + torch.randn_like(clean) / 20), clean)

    export(Call(train(layers, loss), forward), path, {"noisy": clean[:1]}, ["clean"])


def resnet18(path):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    inputs = {"pixels": torch.zeros(1, 3, 224, 224)}
    export(Call(model, lambda model, x: model(x).logits), path, inputs, ["logits"])


def hidden_state(model, *inputs):
    return model(*inputs).last_hidden_state


def dinov2(path):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=2)
    # Resize the position embedding once, as deployments at a fixed size do.
    positions = model.embeddings.interpolate_pos_encoding(torch.zeros(1, 50, 384), 98, 98)
    model.embeddings.position_embeddings = nn.Parameter(positions.detach())
    inputs = {"pixels": torch.zeros(1, 3, 98, 98)}
    export(Call(model, hidden_state), path, inputs, ["hidden"], dynamo=True)


def whisper(path):
    """The encoder's first layer, for one second of sound."""
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    model.layers = model.layers[:1]
    model.embed_positions = nn.Embedding.from_pretrained(model.embed_positions.weight[:50].clone())
    model.config.max_source_positions = 50
    export(Call(model, hidden_state), path, {"mel": torch.zeros(1, 80, 100)}, ["hidden"], True)


def smollm(path):
    """One decoder layer: RMS norm, rotary positions, grouped queries and a causal mask."""
    model = transformers.AutoModel.from_pretrained(
        SMOLLM, dtype=torch.float32, num_hidden_layers=1, use_cache=False
    )
    model.embed_tokens = nn.Embedding.from_pretrained(
        model.embed_tokens.weight[:VOCABULARY].clone()
    )
    inputs = {name: torch.ones(1, 12, dtype=torch.long) for name in ("input_ids", "attention_mask")}
    export(Call(model, hidden_state), path, inputs, ["hidden"], dynamo=True)
