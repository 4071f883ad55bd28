// The images of a message that is being written: pasted, dropped or chosen, and shown as thumbnails.

import { $, fromTemplate } from "./dom.js";

// Each request carries all of a chat's images, so a larger file is redrawn with fewer pixels.
const UNCHANGED_BYTES = 2 * 2 ** 20;
const UNCHANGED_TYPES = /^image\/(png|jpeg|webp|gif)$/;
const REDRAWN_PIXELS = 4_000_000;
const JPEG_QUALITY = 0.9;

/** Sends "change" when an image comes or goes. */
export class Attachments extends EventTarget {
  ids = [];
  #form; #chats; #status;

  /** Files may be pasted or dropped anywhere in `zone`. */
  constructor(form, { chats, status }, zone = form) {
    super();
    [this.#form, this.#chats, this.#status] = [form, chats, status];
    const chooser = $("[type=file]", form);
    $(".attach", form).onclick = () => chooser.click();
    chooser.onchange = () => {
      this.#attach([...chooser.files]);
      chooser.value = ""; // or the same file couldn't be chosen again
    };
    const take = (event, { files }) => {
      if (!files.length || event.defaultPrevented) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    // Text copied from a document or a spreadsheet comes with a picture of itself.
    const isText = ({ types }) => types.includes("text/plain") && types.includes("text/html");
    zone.addEventListener("paste", (event) => isText(event.clipboardData) || take(event, event.clipboardData));
    zone.addEventListener("drop", (event) => take(event, event.dataTransfer));
    zone.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  }

  /** Holds these images instead. The others are deleted, unless a turn has them. */
  set(ids) {
    this.#chats.releaseImages(this.ids.filter((id) => !ids.includes(id)));
    this.#chats.images.save(ids);
    this.ids = ids;
    const items = thumbnails(ids, this.#chats.images);
    for (const [index, item] of items.entries()) {
      const button = item.appendChild(fromTemplate("#remove-image"));
      button.ariaLabel = `Remove image ${index + 1}`;
      button.onclick = () => {
        this.#remove(ids[index]);
        ([...this.#form.querySelectorAll(".images button")][Math.min(index, ids.length - 2)] ?? $("textarea", this.#form)).focus();
      };
    }
    $(".images", this.#form).replaceChildren(...items);
    this.dispatchEvent(new Event("change"));
  }

  #attach(files) {
    const limits = this.#status.imageLimits, other = files.find(({ type }) => !type.startsWith("image/"));
    const refusal = !limits ? "this server has loaded no model that reads images"
      : other ? `“${other.name}” is not an image`
      : this.ids.length + files.length > limits.count ? `this server takes at most ${limits.count} in a chat` : "";
    this.#status.showError(refusal && `No image was attached: ${refusal}.`);
    if (refusal) return;
    this.set([...this.ids, ...files.map((file) => {
      const url = read(file, limits), id = this.#chats.images.add(url);
      url.catch(({ message }) => {
        this.#remove(id);
        this.#status.showError(`“${file.name}” was not attached. ${message}`);
      });
      return id;
    })]);
    $("textarea", this.#form).focus();
  }

  #remove(id) {
    this.set(this.ids.filter((other) => other !== id));
  }
}

/** A list item for each image. */
export function thumbnails(ids, images) {
  return ids.map((id, index) => {
    const item = fromTemplate("#image"), name = `Image ${index + 1}`;
    images.url(id).then((src) => Object.assign($("img", item), src ? { src, alt: name } : { alt: `${name} is missing` }));
    return item;
  });
}

/** The file as a data URL. One that the browser can't decode goes as it is, for the server to judge. */
async function read(file, limits) {
  const unchanged = file.size <= Math.min(UNCHANGED_BYTES, limits.bytes) && UNCHANGED_TYPES.test(file.type);
  const blob = unchanged ? file : await redraw(file).catch(() => file);
  if (blob.size > limits.bytes) throw new Error(`An image may have at most ${limits.bytes.toLocaleString()} bytes.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onloadend = () => (reader.error ? reject(reader.error) : resolve(reader.result));
    reader.readAsDataURL(blob);
  });
}

async function redraw(file) {
  const bitmap = await createImageBitmap(file); // turned as its EXIF says
  const scale = Math.min(1, Math.sqrt(REDRAWN_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // JPEG would make what is transparent black
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}
