// SPDX-License-Identifier: GPL-2.0
/*
 * Plays a device that holds one slot in every segment of swiotlb while it is loaded, as
 * long-lived receive buffers come to do. The kernel needs swiotlb=force.
 */
#include <linux/dma-mapping.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/swiotlb.h>

#define MAX_SLOTS	(SZ_64M / IO_TLB_SIZE)

static bool dense;
module_param(dense, bool, 0444);
MODULE_PARM_DESC(dense, "Hold the first slot of every fourth page instead");

static struct platform_device *platform;
static dma_addr_t *slots;
static int held;

static void unmap(dma_addr_t slot)
{
	dma_unmap_page(&platform->dev, slot, IO_TLB_SIZE, DMA_TO_DEVICE);
}

static void release(void)
{
	while (held)
		unmap(slots[--held]);
	kvfree(slots);
	platform_device_unregister(platform);
}

static int __init hog_init(void)
{
	dma_addr_t first = DMA_MAPPING_ERROR;
	int taken;

	platform = platform_device_register_simple(KBUILD_MODNAME, PLATFORM_DEVID_AUTO, NULL, 0);
	if (IS_ERR(platform))
		return PTR_ERR(platform);
	slots = kvcalloc(MAX_SLOTS, sizeof(*slots), GFP_KERNEL);
	if (!slots || dma_max_mapping_size(&platform->dev) == SIZE_MAX) {
		release();
		return -ENODEV;
	}

	for (taken = 0; taken < MAX_SLOTS; taken++) {
		slots[taken] = dma_map_page_attrs(&platform->dev, ZERO_PAGE(0), 0, IO_TLB_SIZE,
						  DMA_TO_DEVICE, DMA_ATTR_NO_WARN);
		if (dma_mapping_error(&platform->dev, slots[taken]))
			break;
		first = min(first, slots[taken]);
	}
	for (int i = 0; i < taken; i++) {
		if ((slots[i] - first) % (dense ? 4 * PAGE_SIZE : IO_TLB_SEGSIZE * IO_TLB_SIZE))
			unmap(slots[i]);
		else
			slots[held++] = slots[i];
	}
	pr_info(KBUILD_MODNAME ": holds %d of %d slots\n", held, taken);
	return 0;
}

static void __exit hog_exit(void)
{
	release();
}

module_init(hog_init);
module_exit(hog_exit);
MODULE_DESCRIPTION("Fragments swiotlb, for tests");
MODULE_LICENSE("GPL v2");
