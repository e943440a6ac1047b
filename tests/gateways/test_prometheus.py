import httpx

from tests.gateways import programs
from tests.server.running import wait_until


def test_prometheus_scrapes_the_server_and_can_work_out_a_percentile(server, tmp_path):
    server.openai.chat.completions.create(**programs.QUESTION)
    config = programs.shipped_config("prometheus.yml", tmp_path, {8000: server.url, 8001: server.url})
    address = programs.free_address()
    flags = [f"--config.file={config}", f"--web.listen-address={address}", f"--storage.tsdb.path={tmp_path / 'data'}"]

    def query(expression):
        return httpx.get(f"http://{address}/api/v1/query", params={"query": expression}).json()["data"]["result"]

    with programs.daemon(tmp_path, f"http://{address}/-/ready", "prometheus", *flags):
        (tokens,) = wait_until(lambda: query("vllm:generation_tokens_total"))
        (median,) = query("histogram_quantile(0.5, vllm:time_to_first_token_seconds_bucket)")
    assert tokens["metric"]["model_name"] == "smol"
    assert float(tokens["value"][1]) == server.metric("vllm:generation_tokens_total")
    assert float(median["value"][1]) > 0
