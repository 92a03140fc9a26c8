"""Trains with Lightning, resumes from a checkpoint, and prints the losses. Give it gpu or cpu."""

import json
import sys

import lightning
import torch
from torch import nn

accelerator, losses = sys.argv[1], []


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
        self.layers = nn.Sequential(*layers, nn.Linear(36, 3))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        assert loss.is_cuda == (accelerator == "gpu")
        self.log("loss", loss, on_epoch=True)
        losses.append(loss.item())
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


lightning.seed_everything(0)
data = torch.utils.data.TensorDataset(torch.randn(32, 1, 8, 8), torch.randint(3, (32,)))
loader = torch.utils.data.DataLoader(data, 8, pin_memory=accelerator == "gpu")
options = {"accelerator": accelerator, "gradient_clip_val": 1, "enable_progress_bar": False}
(first := lightning.Trainer(max_epochs=2, **options)).fit(Classifier(), loader, loader)
saved = first.checkpoint_callback.best_model_path
lightning.Trainer(max_epochs=3, **options).fit(Classifier(), loader, ckpt_path=saved)
print(json.dumps(losses))
