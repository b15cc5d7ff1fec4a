"""BERT (Devlin et al., arXiv:1810.04805), and its relatives DistilBERT and RoBERTa."""

from official.models.bert.config import BertConfig as BertConfig
from official.models.bert.networks import BertClassifier as BertClassifier
from official.models.bert.networks import BertEncoder as BertEncoder
from official.models.bert.networks import BertPretrainer as BertPretrainer
from official.models.bert.networks import BertSpanLabeler as BertSpanLabeler
from official.models.bert.networks import BertTagger as BertTagger
from official.models.bert.networks import Features as Features
