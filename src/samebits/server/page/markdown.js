// The Markdown that chat models write, as DOM nodes. Any prefix of a text renders, since answers
// arrive in pieces. HTML stays text, and an image is only a link, so an answer loads nothing.

import { copyButton, element } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^\s`]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]()#|~<>!.+-])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]+)\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\))+)\)/,
    /(?<address>https?:\/\/[^\s<>]*[^\s<>.,;:!?)\]"'*])/,
    /\*\*(?<strong>\S(?:.*?\S)??\*?)\*\*/,
    /~~(?<del>\S(?:.*?\S)??)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.*?[^\s*_])??)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const CODE_TOKEN = new RegExp(
  [
    /(?<comment>(?<=^|\s)(?:# |\/\/).*)/,
    /(?<string>"(?:[^"\\\n]|\\.)*"|(?<!\w{2})'(?:[^'\\\n]|\\.)*')/,
    /\b(?<number>\d+(?:\.\d+)?|true|false|null|True|False|None)\b/,
    /\b(?<keyword>as|async|await|break|case|catch|class|const|continue|def|elif|else|except|export|fn|for|from|func|function|if|import|in|let|new|raise|return|struct|throw|try|var|while|with|yield)\b/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gm",
);

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

export function codeBlock(code, language) {
  const isPlain = ["", "text", "txt", "plaintext"].includes(language);
  const content = isPlain ? code : replaceMatches(code, CODE_TOKEN, highlighted);
  return element(
    "figure",
    { class: "code" },
    element("figcaption", {}, language || "text", copyButton("Copy code", code)),
    element("pre", { tabindex: 0 }, element("code", {}, content)),
  );
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) || startsTable();

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      const [, indent, fence, language] = match;
      at++;
      const code = takeWhile((next) => !closesFence(next, fence));
      at++;
      nodes.push(codeBlock(code.map((one) => outdent(one, indent.length)).join("\n"), language));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${Math.min(match[1].length + 1, 6)}`, {}, inline(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((one) => one.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      const [, indent, number] = match;
      const items = [];
      while ((match = ITEM.exec(lines[at] ?? "")) && !match[2] === !number) {
        const [marker, first] = [match[0], lines[at++]];
        const rest = takeWhile((next) => !next.trim() || next.search(/\S/) > indent.length + 1);
        const own = [first.slice(marker.length), ...rest.map((one) => outdent(one, marker.length))];
        items.push(element("li", {}, blocks(own, depth + 1)));
      }
      nodes.push(number ? element("ol", { start: number }, items) : element("ul", {}, items));
    } else if (startsTable()) {
      const [head, , ...body] = takeWhile((next) => next.includes("|"));
      const rows = [row("th", head), ...body.map((one) => row("td", one))];
      nodes.push(element("div", { class: "table", tabindex: 0 }, element("table", {}, rows)));
    } else {
      const paragraph = takeWhile((next) => next.trim() && !startsBlock(next));
      nodes.push(element("p", {}, inline(paragraph.join("\n"))));
    }
  }
  return nodes;
}

function closesFence(line, fence) {
  return line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
}

function outdent(line, width) {
  return line.slice(Math.min(width, line.search(/[^ ]|$/)));
}

function row(tag, line) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  return replaceMatches(text, INLINE, ({ escaped, code, label, target, address, ...styles }) => {
    if (escaped) return escaped;
    if (code) return element("code", {}, code);
    if (target || address) {
      const attributes = { href: target ?? address, target: "_blank", rel: "noopener noreferrer" };
      return element("a", attributes, label ?? address);
    }
    const tag = ["strong", "del", "em"].find((name) => styles[name]);
    return element(tag, {}, inline(styles[tag], depth + 1));
  });
}

function highlighted(groups) {
  const [kind, text] = Object.entries(groups).find(([, found]) => found);
  return element("span", { class: kind }, text);
}

function replaceMatches(text, pattern, toNode) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(pattern)) {
    nodes.push(text.slice(done, match.index), toNode(match.groups));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}
