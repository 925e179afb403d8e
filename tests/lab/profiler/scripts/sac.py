"""SAC in stock TorchRL, built in another file and run inside a function."""

import sac_parts
import torch

import rlnb


def main():
    torch.manual_seed(0)
    actor = sac_parts.make_actor()
    collector, buffer = sac_parts.make_collector(actor), sac_parts.make_buffer()
    loss, updater = sac_parts.make_loss(actor)
    optimizers = sac_parts.make_optimizers(loss)

    def update(batch):
        terms = loss(batch)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        updater.step()
        return terms.detach()

    frames = 0
    with rlnb.profile(interval=0.0005) as profile:
        for data in collector:
            frames += data.numel()
            buffer.extend(data.reshape(-1))
            for _ in range(4):
                update(buffer.sample())
            collector.update_policy_weights_()
    collector.shutdown()
    return profile, loss, frames


profile, loss, frames = main()
