"""A Hugging Face BERT with a LoRA adapter, on sentences of different lengths. Needs `pip install transformers peft`.

The model is built from a config and the sentences are made up, so nothing is downloaded. For a real task, use
`from_pretrained`, a tokenized data set and `transformers.DataCollatorWithPadding`.
"""

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification

from pbbackend.federation import Config, Federation

TOPICS, WORDS_A_TOPIC = 3, 10
CONFIG = Config.from_dict(
    {
        "data": {"partition": "dirichlet", "alpha": 2.0},
        "clients": {"total": 4},
        "train": {"rounds": 8, "batch_size": 16, "optimizer": "adam", "lr": 0.01},
    }
)


def model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = BertConfig(vocab_size=1 + TOPICS * WORDS_A_TOPIC, num_labels=TOPICS, initializer_range=0.2, **sizes)
    adapter = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return get_peft_model(BertForSequenceClassification(bert), adapter)


def sentences():
    """Each topic has its own words. Token 0 is padding."""
    return [
        {
            "input_ids": 1 + row % TOPICS * WORDS_A_TOPIC + torch.randint(WORDS_A_TOPIC, (4 + row % 8,)),
            "labels": row % TOPICS,
        }
        for row in range(400)
    ]


def pad(samples):
    """The keys are the model's keyword arguments. Given `labels`, it returns its own loss."""
    input_ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = torch.tensor([sample["labels"] for sample in samples])
    return {"input_ids": input_ids, "attention_mask": input_ids != 0, "labels": labels}


def run(config=CONFIG, out="runs/lora"):
    return Federation(config, out=out, data=sentences, collate=pad, model=model).run()


if __name__ == "__main__":
    print(f"accuracy {run().accuracy:.3f}")
