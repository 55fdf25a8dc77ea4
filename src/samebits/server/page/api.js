// The server's public API. Addresses are relative, so the page also works under a proxy's prefix.

class ApiError extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

export async function listModels(key, signal) {
  const response = await send("v1/models", key, { signal });
  return (await response.json()).data;
}

/** Whether the server might take the same request with fewer turns. */
export function isTooLong({ code, status }) {
  const codes = ["context_length_exceeded", "too_many_images", "out_of_memory"];
  return status === 413 || (status === 400 && codes.includes(code));
}

/** Throws what the server has against this image. If it cannot be asked now, sending will tell. */
export async function checkImage(model, image, content, key) {
  const body = await bodyOf({ model, turns: [{ role: "user", images: [image] }] }, () => content);
  await send("tokenize", key, { method: "POST", body }).catch((error) => {
    if (error.status !== 413 && error.code !== "invalid_image") return;
    throw new Error(withName(error.message, "it"));
  });
}

/** Yields each chunk of a streamed answer. The request has `turns` in place of messages. */
export async function* streamChat(request, contentOf, key, signal) {
  const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
  const options = { method: "POST", body: await bodyOf(streamed, contentOf), signal };
  const response = await send("v1/chat/completions", key, options).catch((error) => {
    const [, turn, place] = /^messages\[(\d+)\]\.content\[(\d+)\]$/.exec(error.param) ?? [];
    const image = request.turns[turn]?.images?.[place];
    if (image) error.message = withName(error.message, image.name);
    throw error;
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError({ message: "the connection broke before the answer ended" });
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (!event.startsWith("data: ")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}

/** Images are spliced in as Blobs, since a large one would hold up the page as a string. */
async function bodyOf({ turns, ...fields }, contentOf) {
  const messages = turns.map(({ role, text = "", reasoning, images = [] }) => {
    const parts = images.map(() => ({ type: "image_url", image_url: { url: "" } }));
    if (text) parts.push({ type: "text", text });
    const content = images.length ? parts : text;
    return { role, content, reasoning_content: reasoning || undefined };
  });
  const contents = await Promise.all(turns.flatMap(({ images = [] }) => images).map(contentOf));
  const json = JSON.stringify({ messages, ...fields });
  if (!contents.length) return json;
  const pieces = json.split(/(?<=\{"url":")/); // in a user's text, these quotes are escaped
  return new Blob(pieces.flatMap((piece, index) => [piece, contents[index] ?? ""]));
}

/** The server knows an image only by its place. */
function withName(message, name) {
  return message.replace(/^messages\S+: /, "").replace("the image data", () => name);
}

async function send(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError({ message: "the server cannot be reached. Is it still running?" });
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  const error = refusal.error ?? { message: `the server answered ${response.status}` };
  throw new ApiError(error, response.status);
}
