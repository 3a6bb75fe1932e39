// Asks an opwire server for an op's shapes, and then runs the op.
//
//     opwire protos protos && npm install && node client.js 127.0.0.1:50051
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const files = ["opwire/v1/op_service.proto", "opwire/v1/shape_service.proto"];
// Without keepCase the fields are in camelCase, and one such as int_value is silently dropped.
const options = { includeDirs: ["protos"], keepCase: true, longs: Number, enums: String };
const { v1 } = grpc.loadPackageDefinition(protoLoader.loadSync(files, options)).opwire;

const address = process.argv[2] ?? "127.0.0.1:50051";
const shapes = new v1.ShapeService(address, grpc.credentials.createInsecure());
const ops = new v1.OpService(address, grpc.credentials.createInsecure());
const call = (service, method, request) => promisify(service[method]).call(service, request);

const op = "split_with_num";
const attributes = { num: { int_value: 2 }, axis: { int_value: 1 } };
const dtype = "DATA_TYPE_FLOAT32";

const dims = ["B", "H"].map((text) => ({ expression: { text } }));
const inference = await call(shapes, "InferShapes", { op, attributes, inputs: [{ dtype, dims }] });
console.log("shape:", inference.outputs[0].dims.map((dim) => dim.expression?.text ?? dim.size));
for (const { condition } of inference.constraints) console.log("requires:", condition.text);

const data = Buffer.from(new Float32Array([1, 2, 3, 4]).buffer);
const inputs = [{ dtype, shape: [1, 4], data }];
for (const output of (await call(ops, "Execute", { op, attributes, inputs })).outputs) {
  // The copy is aligned, as a Float32Array must be.
  console.log("piece:", [...new Float32Array(new Uint8Array(output.data).buffer)]);
}
shapes.close();
ops.close();
