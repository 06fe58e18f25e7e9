from cntk_layers.runtime import memory


def test_a_gpu_call_is_guarded_again_only_after_other_arrays_nearly_fill_the_memory(monkeypatch):
    statistics = {"bytes_limit": 1000, "bytes_in_use": 100, "peak_bytes_in_use": 600}
    monkeypatch.setattr(memory, "_read_gpu_statistics", lambda: statistics)
    history, is_guarded = memory.CallHistory(), []
    for bytes_in_use in (100, 100, 200, 450, 450, 452):
        statistics["bytes_in_use"] = bytes_in_use
        is_guarded.append(history.can_run_out_of_memory("signature"))
        history.record_success("signature")
    assert is_guarded == [True, False, False, True, False, False]
