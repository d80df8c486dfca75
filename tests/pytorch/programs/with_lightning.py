from pathlib import Path

import common
import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.epochs = common.network(), []

    def training_step(self, batch):
        self.epochs.append(self.current_epoch)
        common.maybe_die(self.global_step)
        return torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


model, saved = Regression(), Path("state/last.ckpt")
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=common.EPOCHS,
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(saved.parent, save_last=True)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = torch.utils.data.DataLoader(common.examples(), common.BATCH)
trainer.fit(model, loader, ckpt_path=saved if saved.exists() else None)
common.report(model.epochs[0], model.parameters())
