"""Two plain programs for `crosspath tune -- python benchmarks/programs.py NAME`.

Run alone, each prints its result and its time. `--compile` gives its parts to default
`torch.compile`, and `--apply DIR` swaps in what `tune --to DIR` wrote. The picture needs diffusers.
"""

import argparse
import runpy
import statistics
import time

import torch


def speech(device, dtype, is_full):
    """30 tokens from 30 s of chords: whisper-tiny, or large-v3's shape with random weights."""
    import transformers as hf

    if is_full:
        sizes = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
        both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        with torch.device(device):
            config = hf.WhisperConfig(d_model=1280, num_mel_bins=128, **both)
            model = hf.WhisperForConditionalGeneration(config)
    else:
        model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    model = model.to(device, dtype).eval()
    seconds = torch.arange(480_000) / 16_000
    sound = sum((seconds * pitch * (2 + seconds.floor() % 5)).sin() for pitch in (440, 550, 660))
    extractor = hf.WhisperFeatureExtractor(model.config.num_mel_bins)
    heard = extractor(sound.numpy() / 4, sampling_rate=16_000, return_tensors="pt").input_features
    options = {"min_new_tokens": 30, "max_new_tokens": 30} | ({} if is_full else {"language": "en"})

    def work():
        return model.generate(heard.to(device, dtype), **options)[0].tolist()

    return model, [model.model.encoder, model], work


def picture(device, dtype, is_full):
    """20 steps of a random latent diffusion model: a small one, or Stable Diffusion 1.5's shape."""
    import diffusers as hf

    if is_full:
        widths, context = (128, 256, 512, 512), 768
        own = {"sample_size": 64}
    else:
        widths, context = (32, 64), 64
        own = {"sample_size": 32, "block_out_channels": (64, 128), "layers_per_block": 1}
        own["down_block_types"] = "DownBlock2D", "CrossAttnDownBlock2D"
        own["up_block_types"] = "CrossAttnUpBlock2D", "UpBlock2D"
    with torch.device(device):
        unet = hf.UNet2DConditionModel(cross_attention_dim=context, **own)
        vae = hf.AutoencoderKL(
            block_out_channels=widths,
            down_block_types=["DownEncoderBlock2D"] * len(widths),
            up_block_types=["UpDecoderBlock2D"] * len(widths),
        )
    scheduler = hf.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (vae.to(dtype).eval(), None, None, unet.to(dtype).eval(), scheduler, None, None)
    pipe = hf.StableDiffusionPipeline(*parts, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    text = torch.randn(2, 1, 77, context).to(device, dtype)
    noise = torch.randn(1, 4, own["sample_size"], own["sample_size"]).to(device, dtype)

    def work():
        prompts = {"prompt_embeds": text[0], "negative_prompt_embeds": text[1]}
        made = pipe(**prompts, latents=noise, num_inference_steps=20, output_type="np")
        return f"mean {made.images.mean():.4f}"

    return pipe, [unet, vae.decoder], work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["speech", "picture"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--full", action="store_true", help="full size, with random weights")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--apply", metavar="DIR")
    parser.add_argument("--repeat", type=int, default=1, help="the first two are then left out")
    given = parser.parse_args()
    torch.manual_seed(0)
    model, parts, work = globals()[given.name](
        given.device, getattr(torch, given.dtype), given.full
    )
    for part in parts if given.compile else ():
        part.compile()
    if given.apply:
        runpy.run_path(f"{given.apply}/apply.py")["apply"](model)
    times = []
    for _ in range(given.repeat):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    print(f"{result} in {statistics.median(times[2:] or times):.3f} s")


if __name__ == "__main__":
    main()
