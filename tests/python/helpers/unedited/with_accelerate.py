"""A loop of accelerate's. Without a stage in its case, `accelerate launch` configures it."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from cases import (
    SAVED_STEP,
    STEPS,
    make_perceptron,
    make_rows,
    reset_accelerate,
    run_cases,
    zero_section,
)


def make_accelerator(case):
    if "stage" not in case:
        return Accelerator()
    config = {
        "zero_optimization": zero_section(case["stage"]),
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.9,
        "train_micro_batch_size_per_gpu": "auto",
    }
    return Accelerator(
        mixed_precision="bf16" if case["bf16"] else "no",
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
    )


def run(case, folder, resumes):
    reset_accelerate()
    accelerator, model = make_accelerator(case), make_perceptron()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = torch.utils.data.DataLoader(make_rows(), batch_size=2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resumes:
        accelerator.load_state(str(folder / "saved"))
    seen = {"loss": [], "grad_norm": [], "learning_rate": []}
    for epoch in range(int(resumes), STEPS // SAVED_STEP):
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                outputs = model(inputs.to(next(model.parameters()).dtype))
                loss = (outputs.float() - targets).square().mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.9)
                    seen["loss"].append(accelerator.reduce(loss.detach(), "mean").item())
                    seen["grad_norm"].append(float(norm))
                    seen["learning_rate"].append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(str(folder / "saved"))
    return seen | {"weights": accelerator.get_state_dict(model)}


run_cases(run)
