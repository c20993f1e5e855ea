"""Lightning's Trainer, or Fabric, with their DeepSpeedStrategy."""

import lightning
import torch
from cases import (
    RANK,
    RANKS,
    SAVED_STEP,
    STEPS,
    make_perceptron,
    make_rows,
    run_cases,
    whole_weights,
    zero_section,
)
from lightning.fabric.accelerators import CPUAccelerator as FabricCPU
from lightning.fabric.strategies import deepspeed as of_fabric
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import deepspeed as of_trainer
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # Only the checks for CUDA are lifted.
    of_trainer.DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    of_fabric.DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    of_trainer.CUDAAccelerator, of_fabric.CUDAAccelerator = CPUAccelerator, FabricCPU
    for module in (of_trainer, of_fabric):
        module._validate_device_index_selection = lambda _: None
PLACE = {"accelerator": "cuda" if HAS_GPU else "cpu", "devices": RANKS}


def loss_of(model, batch):
    inputs, targets = batch
    return (model(inputs).float() - targets).square().mean()


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = None
        self.seen = {"loss": [], "learning_rate": []}

    def configure_model(self):
        self.layers = self.layers or make_perceptron()

    def training_step(self, batch, index):
        loss = loss_of(self.layers, batch)
        if index % 2:
            self.seen["loss"].append(loss.item())
            self.seen["learning_rate"].append(self.optimizers().param_groups[0]["lr"])
        return loss

    def validation_step(self, batch, _):
        self.log("error", loss_of(self.layers, batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer, scheduler = make_optimizer(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def run_trainer(case, folder, resumes, precision):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        strategy=of_trainer.DeepSpeedStrategy(stage=case["stage"], reduce_bucket_size=5000),
        precision=precision,
        max_steps=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=0.9,
        callbacks=[] if resumes else [saving],
        enable_checkpointing=not resumes,
        enable_progress_bar=False,
        logger=False,
        **PLACE,
    )
    rows = make_rows()
    order = torch.utils.data.DistributedSampler(rows, RANKS, RANK, shuffle=False)
    module, loader = Module(), torch.utils.data.DataLoader(rows, 2, sampler=order)
    start = folder / f"step={SAVED_STEP}.ckpt" if resumes else None
    trainer.fit(module, loader, loader, ckpt_path=start)
    seen = module.seen | {"weights": whole_weights(module)}
    seen["error"] = [trainer.test(module, loader, verbose=False)[0]["error"]]
    if not resumes and trainer.is_global_zero:
        last, converted = folder / f"step={STEPS}.ckpt", folder / "converted.pt"
        seen["weights"] = convert_zero_checkpoint_to_fp32_state_dict(last, converted)["state_dict"]
    return seen


def run_fabric(case, folder, resumes, precision):
    config = {
        "zero_optimization": zero_section(case["stage"]),
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.9,
    }
    strategy = of_fabric.DeepSpeedStrategy(config=config)
    fabric = lightning.Fabric(strategy=strategy, precision=precision, **PLACE)
    fabric.launch()
    with fabric.init_module():
        model = make_perceptron()
    optimizer, scheduler = make_optimizer(model)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(make_rows(), batch_size=4))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
    if resumes:
        fabric.load(folder / "saved", state)
    seen = {"loss": [], "learning_rate": []}
    for epoch in range(state["epoch"], STEPS // SAVED_STEP):
        for batch in loader:
            loss = loss_of(model, batch)
            fabric.backward(loss)
            seen["loss"].append(loss.item())
            seen["learning_rate"].append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if epoch == 0:
            fabric.save(folder / "saved", state | {"epoch": 1})
    return seen | {"weights": whole_weights(model)}


def run(case, folder, resumes):
    precision = "bf16-true" if case["bf16"] else "32-true"
    return (run_fabric if case.get("fabric") else run_trainer)(case, folder, resumes, precision)


run_cases(run)
