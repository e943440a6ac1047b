def request(custom_id, text=None, url="/v1/chat/completions", **fields):
    body = {"messages": [{"role": "user", "content": text or f"say {custom_id}"}], **fields}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def requests(count):
    return [request(f"r{number}") for number in range(count)]


def answers(count):
    return [(f"r{number}", f"say r{number}") for number in range(count)]
