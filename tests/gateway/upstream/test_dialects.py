"""Metrics pages in the form that each engine writes them, with their traps."""

import pytest

from gateway.policy.load import Load
from gateway.upstream.dialects import read_load, recognise

VLLM = rb"""# HELP python_gc_objects_collected_total Objects collected during gc
python_gc_objects_collected_total{generation="0"} 11925.0
# HELP vllm:num_requests_waiting_by_reason Waiting requests, by reason.
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 99.0
# HELP vllm:num_requests_waiting Number of requests waiting to be processed.
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="odd \"name\" } 7"} 2.0
vllm:num_requests_waiting{engine="1",model_name="m"} 1.0
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="m"} 8.0
vllm:num_requests_running{engine="1",model_name="m"} 4.0
vllm:kv_cache_usage_perc{engine="0",model_name="m"} 0.75
vllm:kv_cache_usage_perc{engine="1",model_name="m"} 0.25
vllm:gpu_cache_usage_perc{engine="0",model_name="m"} 0.1
vllm:num_preemptions_total{engine="0",model_name="m"} 3.0
vllm:num_preemptions_created{engine="0",model_name="m"} 1.7e+09
vllm:generation_tokens_total{engine="0",model_name="m"} 1.25e+06
vllm:cache_config_info{block_size="4",engine="0",kv_cache_size_tokens="500",num_gpu_blocks="9"} 1.0
vllm:cache_config_info{block_size="4",engine="1",kv_cache_size_tokens="500",num_gpu_blocks="9"} 1.0
"""
OLD_VLLM = b"""vllm:num_requests_running{model_name="m"} 5.0
vllm:num_requests_waiting{model_name="m"} 0.0
vllm:gpu_cache_usage_perc{model_name="m"} 0.35
vllm:cache_config_info{block_size="16",engine="0",num_cpu_blocks="None",num_gpu_blocks="1000"} 1.0
vllm:cache_config_info{block_size="16",engine="1",num_cpu_blocks="None",num_gpu_blocks="1000"} 1.0
"""
SGLANG = b"""# TYPE sglang:num_queue_reqs gauge
sglang:num_queue_reqs{model_name="m",priority="",tp_rank="0"} 3.0
sglang:num_queue_reqs{model_name="m",priority="0",tp_rank="0"} 1.0
sglang:num_queue_reqs{model_name="m",priority="5",tp_rank="0"} 2.0
sglang:num_running_reqs{model_name="m",priority="",tp_rank="0"} 7.0
sglang:token_usage{model_name="m",tp_rank="0"} 0.66
sglang:max_total_num_tokens{dp_rank="0",moe_ep_rank="0",pp_rank="0",tp_rank="0"} 2048.0
sglang:max_total_num_tokens{dp_rank="0",moe_ep_rank="1",pp_rank="0",tp_rank="1"} 2048.0
sglang:max_total_num_tokens{dp_rank="1",moe_ep_rank="0",pp_rank="0",tp_rank="0"} 2048.0
sglang:max_total_num_tokens{dp_rank="1",moe_ep_rank="1",pp_rank="0",tp_rank="1"} 2048.0
sglang:realtime_tokens_total{mode="prefill_compute",tp_rank="0"} 100.0
sglang:realtime_tokens_total{mode="decode",tp_rank="0"} 850.0
sglang:generation_tokens_total{model_name="m"} 800.0
"""
LLAMA_CPP = b"""# HELP llamacpp:n_decode_total Total number of llama_decode() calls
llamacpp:n_decode_total 250
llamacpp:n_tokens_max 47817
llamacpp:requests_processing 1
llamacpp:requests_deferred 2
"""
PAGES = {
    "vllm": (
        VLLM,
        Load(
            kv_usage=0.5, kv_capacity=1000, waiting=3, running=12, preemptions=3, generated=1.25e6
        ),
    ),
    "vllm before its renaming": (
        OLD_VLLM,
        Load(kv_usage=0.35, kv_capacity=16000, waiting=0, running=5),
    ),
    "sglang": (SGLANG, Load(kv_usage=0.66, kv_capacity=4096, waiting=3, running=7, steps=950)),
    "llama.cpp": (LLAMA_CPP, Load(waiting=2, running=1, steps=250)),
    "unknown": (b"# as in vllm:num_requests_waiting\ntgi_queue_size 4\n", Load()),
}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("engine", PAGES)
def test_an_engine_is_recognised_and_read(engine, newline):
    page, load = PAGES[engine]
    page = page.replace(b"\n", newline)
    assert (recognise(page).name, read_load(page)) == (engine.split()[0], load)


@pytest.mark.parametrize("value", [b"NaN", b"+Inf", b"-1", b"soon", b""])
def test_a_figure_that_makes_no_sense_is_unknown(value):
    assert read_load(b"vllm:kv_cache_usage_perc %s\n" % value) == Load()


@pytest.mark.parametrize(("page", "path"), [(SGLANG, "/ready"), (LLAMA_CPP, "/health")])
async def test_each_engine_is_probed_where_that_is_cheap(gateway, engine, page, path):
    engine.pages["/metrics"] = page.decode()
    await (await gateway(engine)).chat()
    assert {request.path for request in engine.requests} & {"/ready", "/health"} == {path}
