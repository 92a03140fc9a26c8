import assert from "node:assert/strict";

const url = process.env.OPWIRE_URL ?? "http://127.0.0.1:8470";

async function request(method, path, body) {
  const headers = { authorization: `Bearer ${process.env.OPWIRE_TOKEN}` };
  const response = await fetch(url + path, { method, headers, body: JSON.stringify(body) });
  const answer = response.status === 204 ? null : await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}
const call = async (name, body) => (await request("POST", `/v1/ops/${name}`, body)).outputs[0];

// A view may be a part of a larger buffer, so name its part.
function toBase64(view) {
  return Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString("base64");
}
// The copy has a buffer of its own, which starts at the first byte and so is aligned.
function fromBase64(text, TypedArray) {
  return new TypedArray(new Uint8Array(Buffer.from(text, "base64")).buffer);
}

// 1.0 is sent as 1, an integer, unless it is marked as a float.
assert.equal((await call("full", { args: [[2], 1.0] })).dtype, "int64");
assert.equal((await call("full", { args: [[2], { float: 1.0 }] })).dtype, "float64");

// Large integers go as strings, and come back as bytes.
const large = { dtype: "int64", data: [String(2n ** 62n)] };
const next = await call("add", { args: [large, 1], encoding: "base64" });
assert.equal(fromBase64(next.base64, BigInt64Array)[0], 2n ** 62n + 1n);

// Keep a matrix on the server, work on a part of it, and free it.
const { id: context } = await request("POST", "/v1/contexts");
const values = new Float32Array([1, 2, 3, 4, NaN, -0]);
const matrix = { dtype: "float32", shape: [2, 3], base64: toBase64(values) };
const kept = await call("asarray", { context, keep: true, args: [matrix] });
const row = { ...kept, index: "1, :" };
const doubled = await call("multiply", { context, args: [row, 2], encoding: "base64" });
assert.deepEqual([...fromBase64(doubled.base64, Float32Array)], [8, NaN, -0]);
await request("DELETE", `/v1/contexts/${context}/handles/${kept.handle}`);
await request("DELETE", `/v1/contexts/${context}`);
