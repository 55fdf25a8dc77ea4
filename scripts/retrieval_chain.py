"""A LangChain retrieval chain on one server: python retrieval_chain.py URL CHAT_MODEL EMBEDDER"""

import sys

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

NOTES = [
    "The bins are collected on Tuesday mornings.",
    "The spare key is under the blue flowerpot.",
    "The boiler was last serviced in March.",
]

url, chat_model, embedder = sys.argv[1:]
server = {"base_url": url, "api_key": "unused"}
embeddings = OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **server)
retriever = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(search_kwargs={"k": 1})
chain = (
    {"note": retriever | (lambda found: found[0].page_content), "question": RunnablePassthrough()}
    | ChatPromptTemplate.from_template("Answer from this note: {note}\n\n{question}")
    | ChatOpenAI(model=chat_model, temperature=0, max_tokens=40, **server)
    | StrOutputParser()
)
print(chain.invoke("Where is the spare key?"))
