"""Which tests wait for a later run. Each entry is a pattern for a test's id, after `tests/test_`."""

import re

# `make test-slow`, and so CI. They start many processes, compile, or interpret Triton on many shapes.
# `make test` keeps a case of every mode.
SLOW = [
    r"(aarch64|bench|big_models|cuda_double|determinism|embed|emulated|fairness)\.py",
    r"(machine|planning|recovery|releases|torchrun)\.py",
    r"ahead\.py::test_(other_layouts|windows_and|a_hit|a_slow)",
    r"batch_invariance\.py::(TestTritonEngines|test_triton_attention|test_triton_matmuls)",
    r"cache_groups\.py::test_(workers_run|a_router)",
    r"families\.py::test_(modes_with_workers|norms_across_heads|other_back_ends.*triton)",
    r"fp4\.py::test_(shards|every_code.*triton)",
    r"fp8\.py::test_shards",
    r"gpu_path\.py::test_(.*without_spills|whole_engine)",
    r"heads\.py::.*(stages|shards|pool)",
    r"host_prefixes\.py::.*(stages|shards|pool)",
    r"hybrid\.py::test_(.*parallel_size|speculative_stages|shards|a_pool_writes|tritons_chunked)",
    r"jobs\.py::test_a_signal",
    r"kernels\.py::test_a_matmul_fuses_its_neighbours.*triton",
    r"layouts\.py::test_(drafts_on|swapping_on|replicas|the_depth|verification|a_replica|a_conversation)",
    r"(logprobs_mode|metrics|priority)\.py::.*(pipeline|shards|pool|replicas)",
    r"lora\.py::test_workers",
    r"manual\.py::.*python.*http",
    r"migration\.py::test_the_native_queue",
    r"models\.py::test_smollm2",
    r"pipeline\.py::test_(the_tokens_of_plain_decoding(?!\[2-1-good)|training|any_layout)",
    r"pool\.py::test_(the_tokens_of_plain_decoding(?!.*max_num_batched_tokens)|a_worker)",
    r"train_command\.py::test_one_sequence",
    r"quantised\.py::test_(shards|an_adapter)",
    r"quantised_kernels\.py::test_(linear|experts_give|attention_over).*triton",
    r"http\.py::test_(a_pipeline_that|sigterm|calls_that_outlast|a_port_in|a_chat_with_no_limit)",
    r"constraints\.py::test_every_mode.*(shards|stages|replicas)",
    r"async\.py::test_the_(async_example|step_loop_example|library_is_quiet)",
    r"tools\.py::test_the_openai_client.*plain",
    r"updates\.py::test_(every_mode(?!.*one.device)|a_worker|the_rl_example|a_head.*(stages|pool))",
    r".*16.lanes,.emulated",
]

# `make test-exhaustive`, which CI has no time for. Most repeat a slow test on one more target, family,
# layout or way to install. The others are the longest tests of failures, and the longer benchmarks.
EXHAUSTIVE = [
    r"bench\.py::test_the_other_benchmarks_run\[(layouts|plans|ahead|pipeline|neighbours|agreement|soak)",
    r"bench\.py::test_the_other_benchmarks_run\[(structured|replicas|jobs|first_token|pool|simulate.--paper)",
    r"batch_invariance\.py::TestTritonEngines::test_(recurrent|a_pool|a_pipeline|without_the_option)",
    r"bench\.py::test_a_saved_pool",
    r"bench\.py::test_gpu_check_rehearses_on_a_cpu\[other flags",
    r"big_models\.py::test_it_is_(trained|planned)_for",
    r"cuda_double\.py::test_graphs_that_cannot_be_trusted_are_not_used\[wrong_attention",
    r"cuda_double\.py::test_batch_invariance_is_proven_on_every_stage",
    r"cuda_double\.py::test_a_dflash_head\[(?!whole)",
    r"determinism\.py::test_any_batch_and_mode\[quantised-(pool|pipeline)",
    r"embed\.py::test_an_install_from_git",
    r"emulated\.py::test_(the_plans_best_row|every_mode.*everything)",
    r"gpu_path\.py::test_every_family_compiles_without_spills\[(?!90-widest)",
    r"gpu_path\.py::test_every_launch_compiles_without_spills",
    r"gpu_path\.py::test_every_variant_compiles_without_spills\[(?!100-experts)",
    r"gpu_path\.py::test_quantised_launches_compile_without_spills\[(?!90-default)",
    r"gpu_path\.py::test_(fp8_launches|bidirectional)",
    r"gpu_path\.py::test_fp4_launches_compile_without_spills\[(?!90-nvfp4)",
    r"gpu_path\.py::test_float32_over_8_bit_kv_compiles_without_spills\[(?!120)",
    r"families\.py::test_modes_with_workers\[(?!qwen3.5.moe|gemma.4-|nemotron-h-stages)",
    r"families\.py::test_other_back_ends\[(llama|m[a-z]*stral|qwen[23]-|qwen3.moe|phi-3|olmo.2|granite.4.d|granite-).*triton",
    r"families\.py::test_norms_across_heads.*olmo",
    r"host_prefixes\.py::test_conversations.*(shards|(windows|recurrent)-stages|(attention|some.windows)-pool)",
    r"layouts\.py::test_(swapping_on.*pipeline.*tensor|replicas\[(stages|pool)|drafts_on.*ngram)",
    r"heads\.py::test_no_setting.*\[(?!dflash-(pool.migrating|three)|mtp-pool\]).*(stages|shards|pool)",
    r"heads\.py::test_drafts_are_the_same_after.*\[(?!dflash-pool|eagle-stages)",
    r"heads\.py::test_(every_kind|from_one_token).*\[(?!dflash-pool).*(stages|pool)",
    r"heads\.py::test_an_emulated_head.*\[(?!dflash-three).*(stages|pool)",
    r"hybrid\.py::test_speculative_stages\[4-2",
    r"jobs\.py::test_killed_at_twenty",
    r"models\.py::test_granite_4_matches",
    r"layouts\.py::test_drafts_on_shards_and_stages.*3",
    r"pipeline\.py::test_the_tokens_of_plain_decoding\[([34]-1-None|4-1-useless|1-4|2-2-None|4-1-good)",
    r"pipeline\.py::test_any_layout_collects_the_same_answers\[(3-1|2-2)",
    r"pool\.py::test_the_tokens_of_plain_decoding.*'tensor_parallel_size':.4",
    r"pool\.py::test_an_unguarded",
    r"recovery\.py::test_(a_job_whose|an_idle_server)",
    r"recovery\.py::test_requests_go_on_with_the_same_tokens\[(sharded|stages)",
    r"updates\.py::test_a_head_drafts.*\[(?!pool-mtp).*(stages|pool)",
    r"priority\.py::.*by.the.(slots|budget)-pipeline",
    r"torchrun\.py::test_(a_script_that_ends|a_server_on)",
    r"updates\.py::test_every_mode.*shards",
    r"torchrun\.py::test_a_job_on_two_replicas\[a process a replica",
]


def tier_of(test_id):
    """None for `make test`."""
    for tier, patterns in (("exhaustive", EXHAUSTIVE), ("slow", SLOW)):
        if any(re.match(pattern, test_id.removeprefix("tests/test_")) for pattern in patterns):
            return tier
    return None
