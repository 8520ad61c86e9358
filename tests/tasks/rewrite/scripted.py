"""A chat endpoint on loopback whose drafts and verdicts are scripted."""

import json
import re
import threading


class Scripted:
    """`drafts` are given out in turn. A text is off target if it has a word of `off`, and so on."""

    def __init__(self):
        self.drafts, self.asked, self.status = ["unused"], [], lambda last: 200
        self.off, self.unfaithful, self.garbled = "rubbish|awful", "brass", "the the"
        self.log_probs = "given"  # or "ignored", or "refused"
        self.log_odds = 8  # of each answer on meaning and wording. One on style is sure
        self._lock = threading.Lock()

    def __call__(self, body):
        request = json.loads(body)
        system, last = request["messages"][0]["content"], request["messages"][-1]["content"]
        status = 400 if request.get("logprobs") and self.log_probs == "refused" else self.status(last)
        if status != 200:
            return status, b'{"error": {"message": "no"}}'
        if system.startswith("You are an editor"):
            with self._lock:
                text = self.drafts[min(len(self.asked), len(self.drafts) - 1)]
                self.asked.append(request["messages"])
            return self._reply(text, [])
        text = last.rpartition(": ")[2]
        faults = [f"{self.unfaithful}|{self.garbled}", self.garbled] if "Rewrite: " in last else [self.off]
        answers = [not re.search(fault, text) for fault in faults]
        return self._reply("\n".join("Answer: Yes" if each else "Answer: No" for each in answers), answers)

    def _reply(self, text, answers):
        log_odds = self.log_odds if len(answers) == 2 else 8

        def token(answer):
            words = ["Yes", "No"] if answer else ["No", "Yes"]
            listed = [{"token": word, "logprob": odds} for word, odds in zip(words, (0, -log_odds), strict=True)]
            return listed[0] | {"top_logprobs": listed}

        log_probs = {"content": [*map(token, answers)]} if self.log_probs == "given" else None
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop", "logprobs": log_probs}
        return 200, json.dumps({"choices": [choice]}).encode()
